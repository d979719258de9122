"""Tools from plain Python functions, and from files of them."""

from treadle.tools.python.functions import as_tool, build_tool, load_function, load_tools, tool

__all__ = ["as_tool", "build_tool", "load_function", "load_tools", "tool"]
