"""What else a journal is good for: export it, replay it against today's agent, or fork it."""
