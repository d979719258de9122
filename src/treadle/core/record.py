"""The base of all that a journal holds."""

from msgspec import Struct


class Record(Struct, frozen=True, omit_defaults=True, gc=False):  # frozen, so never in a cycle
    """Defaults are not stored, so a default is part of the journal's format and never changes."""
