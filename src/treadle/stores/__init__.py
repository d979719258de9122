"""Where journals are kept: a SQLite file, memory, or PostgreSQL."""

from treadle.stores.copying import copy_store
from treadle.stores.location import open_store

__all__ = ["copy_store", "open_store"]
