"""Agent Skills, in the open SKILL.md format."""

from treadle.tools.skills.toolset import Skills

__all__ = ["Skills"]
