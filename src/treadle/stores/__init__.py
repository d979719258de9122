"""Where journals are kept: a SQLite file, memory, or PostgreSQL."""

from treadle.stores.location import data_dir, open_store

__all__ = ["data_dir", "open_store"]
