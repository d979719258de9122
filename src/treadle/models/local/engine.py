"""A loaded model, which remembers the tokens that it read last."""

import json
import os
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path

import numpy as np
from tokenizers.decoders import DecodeStream

from treadle.core.errors import ModelError
from treadle.core.events import Progress
from treadle.core.messages import Call, Reply, StopReason, Usage, View
from treadle.core.ports.model import Emit
from treadle.models.local import prompt
from treadle.models.local.checkpoint import Floats
from treadle.models.local.cores import cores
from treadle.models.local.reader import Reader
from treadle.models.local.sampler import Sampler
from treadle.models.local.source import traits
from treadle.models.local.vocabulary import Vocabulary

MAX_TOKENS = 2048  # unless set; at a few tokens a second, a reply that rambles must end some time
_CHUNK = 32  # prompt tokens between two chances to cancel


class Engine:
    def __init__(self, folder: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it reports home unless this is set before the import
        import onnxruntime_genai as genai  # type: ignore[import-untyped]

        self._traits = traits(folder)
        self._vocabulary = Vocabulary(folder, self._traits.vocab_size)
        config = genai.Config(str(folder))
        if threads := cores():  # left alone it takes half of the processors, as if each core had two
            session = {"intra_op_num_threads": threads}
            config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self._model = genai.Model(config)
        options = genai.GeneratorParams(self._model)
        options.set_search_options(max_length=self._traits.window)
        self._generator = genai.Generator(self._model, options)
        self._seen: list[int] = []

    def reply(self, view: View, emit: Emit, check: Callable[[], None] = lambda: None) -> Reply:
        """`check` is called between steps, and raises to abandon the reply."""
        tokens = self._vocabulary.encode(prompt.render(view, self._traits.thinks))
        if len(tokens) >= (window := self._traits.window):
            message = f"The prompt has {len(tokens):,} tokens, and the local model's window is {window:,}."
            raise ModelError(message, "overflow", window=window)
        reused = self._rewind(tokens)
        self._prefill(tokens[reused:], emit, check)
        reader = Reader(emit, bool(view.tools), thinking=self._traits.thinks and prompt.reasons(view))
        stop, written = self._write(view, reader, check)
        parts = reader.finish()
        if stop == "end" and any(isinstance(part, Call) for part in parts):
            stop = "tools"
        return Reply(parts, stop, Usage(len(tokens), written, reused, cost=0.0), raw_stop=stop)

    def logits(self) -> Floats:
        """The score of each token that could come next."""
        return np.array(self._generator.get_logits(), np.float32).reshape(-1)

    def _prefill(self, tokens: list[int], emit: Emit, check: Callable[[], None]) -> None:
        for start in range(0, len(tokens), _CHUNK):
            check()
            self._read(tokens[start : start + _CHUNK])
            if len(tokens) > 2 * _CHUNK:
                emit(Progress("Reading the prompt", min(start + _CHUNK, len(tokens)), len(tokens)))

    def _write(self, view: View, reader: Reader, check: Callable[[], None]) -> tuple[StopReason, int]:
        sampler, stream = Sampler(view, self._vocabulary), DecodeStream(skip_special_tokens=False)
        written = 0
        while True:
            check()
            token = sampler.pick(self.logits(), reader.thinking)
            written += 1
            if token == self._vocabulary.marks[prompt.END]:
                return "end", written
            reader.feed(stream.step(self._vocabulary.decoder, token) or "")
            if reader.called:
                return "tools", written
            if written >= (view.settings.max_tokens or MAX_TOKENS):
                return "truncated", written
            if len(self._seen) + 1 >= self._traits.window:
                return "context_full", written
            self._read([token])

    def _rewind(self, tokens: list[int]) -> int:
        """Forget all but what `tokens` starts with. Its last token is always read, to get the logits."""
        pairs = zip(self._seen, tokens[:-1], strict=False)
        kept = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        if kept < len(self._seen):
            self._generator.rewind_to(kept)
            del self._seen[kept:]
        return kept

    def _read(self, tokens: list[int]) -> None:
        self._generator.append_tokens(np.array(tokens, np.int32))
        self._seen += tokens
