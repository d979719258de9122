"""Pages from the public internet."""

from treadle.tools.builtin.fetch.toolset import Fetch

__all__ = ["Fetch"]
