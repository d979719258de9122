"""Agent files: Markdown with YAML front matter. A file is an `Agent` written down, key for field."""

from treadle.runtime.agent_file.loader import load, stated

__all__ = ["load", "stated"]
