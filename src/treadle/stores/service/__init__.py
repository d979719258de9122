"""The tables that only a service reads: what arrived, what is due, what is owed, and who is working."""
