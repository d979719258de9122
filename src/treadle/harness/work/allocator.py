"""Give freed memory back to the system."""

import ctypes
import sys


def trim() -> None:
    """glibc keeps what each thread has freed, so a service would stay as large as all its peaks together."""
    if sys.platform == "linux" and (malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        malloc_trim(0)
