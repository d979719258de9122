"""Where a model comes from, and where its converted copy is kept."""

import hashlib
import math
import re
import shutil
from pathlib import Path
from typing import TypeVar

import msgspec

from treadle.core.errors import ConfigError
from treadle.core.record import Record
from treadle.util.text import decode

_DEFAULT_REPO = "HuggingFaceTB/SmolLM3-3B"
_DEFAULT_REVISION = "fcdab600285a1a9288ed2b08a38e2499bb9cca79"
MAX_WINDOW = 8192  # the default model's attention cache takes 1.2 GB at this length
CONVERTED = "genai_config.json"  # the file that marks a converted model
CONVERTED_SHARE = 0.5  # of the published weights' size, with room to spare
_LAYOUT = "v2"  # changes when the converter's output does

T = TypeVar("T")


class Repo(Record, frozen=True, tag="repo"):
    name: str
    revision: str = "main"


class LocalFolder(Record, frozen=True, tag="folder"):
    path: str


Source = Repo | LocalFolder


class ModelInfo(msgspec.Struct, frozen=True):
    """What is known of a model without loading it. The defaults are the default model's."""

    type: str = "smollm3"
    context_length: int = MAX_WINDOW
    vocab_size: int = 128256

    @property
    def window(self) -> int:
        return min(self.context_length, MAX_WINDOW)

    @property
    def thinks(self) -> bool:
        return self.type == "smollm3"


class _Converted(msgspec.Struct, frozen=True):
    model: ModelInfo


def locate(rest: str | None) -> Source:
    """The source that `local:REST` names."""
    if not rest or rest == _DEFAULT_REPO:
        return Repo(_DEFAULT_REPO, _DEFAULT_REVISION)
    path = Path(rest).expanduser()
    if (path / CONVERTED).is_file() or (path / "config.json").is_file():
        return LocalFolder(str(path.resolve()))
    if re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", rest) and not path.exists():
        return Repo(rest)
    raise ConfigError(
        f"local:{rest} is neither a Hugging Face repository (OWNER/NAME) nor a folder with config.json and "
        "safetensors weights. Use `local` alone for the default model. For a GGUF file, run it in Ollama "
        "and use ollama:NAME."
    )


def model_dir(source: Source) -> Path:
    """The folder that holds the converted model, or will."""
    from platformdirs import user_cache_path

    match source:
        case Repo(name, revision):
            label = f"{name.replace('/', '--')}-{revision[:12]}"
        case LocalFolder():
            path = Path(source.path)
            if (path / CONVERTED).is_file():
                return path
            label = f"{path.name}-{_fingerprint(path)}"
    return user_cache_path("treadle", appauthor=False) / "models" / f"{label}-{_LAYOUT}"


def model_info(folder: Path) -> ModelInfo:
    path = folder / CONVERTED
    return read_json(path, _Converted).model if path.is_file() else ModelInfo()


def read_json(path: Path, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(decode(path.read_bytes(), path), type=kind)
    except OSError as error:
        raise ConfigError(f"{path} cannot be read: {error.strerror}. A model needs this file.") from None
    except msgspec.DecodeError as error:
        raise ConfigError(f"{path} is not valid: {error}. Get a fresh copy of the model.") from None


def require_space(folder: Path, size: float) -> None:
    if (free := shutil.disk_usage(folder).free) < size:
        raise ConfigError(
            f"Preparing the local model needs {format_size(size)} of disk space, and {folder} has "
            f"{format_size(free)}. Free some space, or set XDG_CACHE_HOME to a folder on a larger disk."
        )


def format_size(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{math.ceil(size / 1e6)} MB"


def _fingerprint(folder: Path) -> str:
    """Changes with the files, so that new weights in the same folder are converted again."""
    files = sorted(file for pattern in ("*.json", "*.safetensors") for file in folder.glob(pattern))
    facts = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files if file.exists()]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]
