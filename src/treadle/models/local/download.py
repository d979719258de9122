"""Fetches a model from the Hugging Face Hub."""

from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from fnmatch import fnmatch
from pathlib import Path

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from treadle.core.errors import ConfigError, ModelError, TreadleError
from treadle.core.events import Progress
from treadle.models.local import checkpoint
from treadle.models.local.protocol import Announcement, Send
from treadle.models.local.source import CONVERTED, CONVERTED_SHARE, Repo, format_size, require_space

_PUBLISHED = ("config.json", "tokenizer.json", "tokenizer_config.json", "model*.safetensors")
_CONVERTED = (CONVERTED, "tokenizer.json", "tokenizer_config.json", "*.onnx", "*.data")
_ALTERNATIVES = (
    "A hosted model or a running Ollama needs no download: set TREADLE_MODEL, or pass --model, to "
    "anthropic:NAME, openai:NAME or gemini:NAME with that provider's key, or to ollama:NAME."
)


def download(repo: Repo, folder: Path, send: Send) -> Path:
    """The folder with the model's files: the Hub's own cache if it has them all, and otherwise `folder`."""
    if cached := _cached(repo):
        return cached
    try:
        _fetch(repo, folder, send)
    except TreadleError:
        raise
    except GatedRepoError:
        raise ConfigError(f"{repo.name} is gated. Accept its terms on the Hub, and set HF_TOKEN.") from None
    except RepositoryNotFoundError:
        raise ConfigError(
            f"There is no folder {repo.name}, and the Hugging Face Hub has no such model. "
            "Check the spelling, or set HF_TOKEN if it is private."
        ) from None
    except Exception as error:  # the Hub's client lets the errors of several libraries through
        raise ModelError(
            f"{repo.name} could not be downloaded from {hub.constants.ENDPOINT}: {error}\n"
            f"Check the connection and try again. {_ALTERNATIVES}"
        ) from None
    return folder


def _cached(repo: Repo) -> Path | None:
    config = hub.try_to_load_from_cache(repo.name, "config.json", revision=repo.revision)
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    shards = list(folder.glob("model-*-of-*.safetensors"))
    whole = bool(shards) and shards[0].stem.endswith(f"-of-{len(shards):05}")
    weights = whole or (folder / "model.safetensors").exists()
    usable = weights and (folder / "tokenizer.json").exists() and not (folder / CONVERTED).exists()
    return folder if usable else None


def _fetch(repo: Repo, folder: Path, send: Send) -> None:
    info = hub.model_info(repo.name, revision=repo.revision, timeout=30)
    listed = [file.rfilename for file in info.siblings or () if "/" not in file.rfilename]
    converted = CONVERTED in listed
    patterns = _CONVERTED if converted else _PUBLISHED
    names = [name for name in listed if any(fnmatch(name, pattern) for pattern in patterns)]

    def get(*files: str) -> None:
        for file in files:
            hub.hf_hub_download(repo.name, file, revision=info.sha, local_dir=folder)

    if not converted:  # refuse it before the large files are fetched
        if "config.json" not in names or not any(name.endswith(".safetensors") for name in names):
            raise ConfigError(f"{repo.name} lacks config.json or safetensors weights. For GGUF, use Ollama.")
        get("config.json")
        checkpoint.architecture(folder, repo.name)
    for leftover in folder.rglob("*.incomplete"):
        leftover.unlink()
    urls = [hub.hf_hub_url(repo.name, name, revision=info.sha) for name in names]
    total = sum(hub.get_hf_file_metadata(url).size or 0 for url in urls)
    require_space(folder.parent, total * (1 if converted else 1 + CONVERTED_SHARE) - _size(folder))
    size = format_size(total)
    send(Announcement(f"Downloading the local model {repo.name}, once: {size}. {_ALTERNATIVES}"))
    get("tokenizer.json")
    checkpoint.control_tokens(folder, repo.name)
    message = f"Downloading {repo.name} ({size})"
    with ThreadPoolExecutor(1) as pool:
        fetching = pool.submit(get, *names)
        while wait([fetching], timeout=0.25).not_done:
            send(Progress(message, min(_size(folder), total - 1), total))
        fetching.result()
    send(Progress(message, total, total))


def _size(folder: Path) -> int:
    size = 0
    for file in folder.rglob("*"):
        with suppress(FileNotFoundError):  # it was renamed as it was finished
            size += file.stat().st_size if file.is_file() else 0
    return size
