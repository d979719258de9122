"""Where tools come from: `python/`, `builtin/`, `skills/` and `mcp/`.

`sandbox/` confines their commands, and `code/` runs scripts that call them. They share the files here.
"""
