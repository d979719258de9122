"""Where Treadle is installed, and where it keeps the user's files."""

from pathlib import Path

PACKAGE = str(Path(__file__).parents[1])


def data_dir() -> Path:
    """Treadle's folder in the user's data directory. It may not exist yet."""
    from platformdirs import user_data_path

    return user_data_path("treadle", appauthor=False)


def plugin_root(folder: Path) -> Path:
    """The Claude Code plugin that holds `folder`, or else that folder."""
    return next((each for each in (folder, *folder.parents) if (each / ".claude-plugin").is_dir()), folder)
