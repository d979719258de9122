"""Files inside the workspace."""

from treadle.tools.builtin.files.toolset import Files

__all__ = ["Files"]
