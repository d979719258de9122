"""Options as people write them."""

from typing import Any


def listed(values: Any) -> tuple[Any, ...]:
    """An option that takes several values, where one, or none, may be given bare."""
    if values is None:
        return ()
    return tuple(values) if isinstance(values, list | tuple | set | frozenset) else (values,)
