"""A model that Treadle runs itself, with no key. The heavy packages load only in the model's own process."""

from functools import cache
from importlib.util import find_spec

import msgspec

from treadle.core.errors import ConfigError
from treadle.core.messages import Reply, View
from treadle.core.ports.model import Emit
from treadle.models.local.process import ModelProcess
from treadle.models.local.prompt import render
from treadle.models.local.protocol import sampling
from treadle.models.local.source import Source, locate, model_dir, model_info

_PACKAGES = ("onnxruntime_genai", "onnx", "numpy", "tokenizers", "huggingface_hub", "llguidance", "filelock")

_process_for = cache(ModelProcess)  # one for each source, however many agents name it


class LocalModel:
    def __init__(self, name: str, source: Source) -> None:
        self.name = name
        self.window = model_info(model_dir(source)).window
        self._source = source

    async def reply(self, view: View, emit: Emit) -> Reply:
        # Both raise for what the model cannot take, and should do so before any download.
        render(view, thinks=False)
        sampling(view.settings)
        reply = await _process_for(self._source).reply(view, emit)
        return msgspec.structs.replace(reply, model=self.name)


def connect(rest: str | None) -> LocalModel:
    """The model spelt `local` or `local:REST`. Nothing is downloaded or loaded until the first reply."""
    source = locate(rest)
    if not all(map(find_spec, _PACKAGES)):
        from treadle.util.extras import install_command

        raise ConfigError(
            "The local model needs Treadle's `local` extra. Install it with:\n\n"
            f"  {install_command('local')}\n\n"
            "Or name another model with --model or TREADLE_MODEL, such as anthropic:NAME or ollama:NAME."
        )
    return LocalModel(f"local:{rest}" if rest else "local", source)


def raw_request(view: View, rest: str | None = None) -> bytes:
    """The prompt that the model `local` or `local:REST` reads for this view."""
    thinks = not rest or model_info(model_dir(locate(rest))).thinks
    return "".join(render(view, thinks)).encode()
