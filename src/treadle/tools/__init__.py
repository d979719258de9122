"""Where tools come from: `python/`, `builtin/`, `skills/` and `mcp/`. The files here are what they share."""
