"""A file that a client attached to its message."""

import base64

from treadle.core.errors import ConfigError
from treadle.core.messages import Content
from treadle.runtime.prompts import attachment


def attached(name: str, encoded: str) -> Content:
    """The bytes say what kind of file it is, whatever the client claims."""
    try:
        return attachment(name, base64.b64decode(encoded))
    except ValueError:
        raise ConfigError(f"Cannot attach {name}: its data is not base64.") from None
