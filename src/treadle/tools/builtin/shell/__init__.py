"""Commands, and what permission rules see of them."""

from treadle.tools.builtin.shell.toolset import Seconds, Shell

__all__ = ["Seconds", "Shell"]
