from datetime import datetime


def current_time() -> str:
    """The current local date and time."""
    return datetime.now().astimezone().isoformat(timespec="seconds")


def add_numbers(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def reverse_string(text: str) -> str:
    """Reverse a string."""
    return text[::-1]
