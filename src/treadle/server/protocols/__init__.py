"""Agents served to other tools: MCP, ACP and AG-UI. Each protocol's package loads when it is first used."""
