"""The tables that only a service writes."""
