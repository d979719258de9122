"""Running a loaded model: text to tokens, a choice of each next token, and the tokens back to a reply."""

import json
import os
import sys
from collections.abc import Callable
from functools import cached_property
from itertools import groupby, takewhile
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

from treadle.core.errors import ModelError
from treadle.core.events import Progress
from treadle.core.messages import Call, Reply, StopReason, Usage, View
from treadle.core.ports.model import Emit
from treadle.models.local.checkpoint import Floats, control_tokens
from treadle.models.local.parser import OutputParser
from treadle.models.local.prompt import CALL, END, END_RESULT, END_THINK, RESULT, THINK, Mark, reasons, render
from treadle.models.local.protocol import sampling
from treadle.models.local.source import model_info, read_json

# Given free white space, the model writes blanks until the limit.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
}

_MAX_TOKENS = 2048  # unless set; at a few tokens a second, a reply that rambles must end some time
_CHUNK = 32  # prompt tokens between two chances to cancel
_MOST_CORES = 16  # beyond this, memory is the limit


class Vocabulary:
    """Text to tokens and back."""

    def __init__(self, folder: Path, size: int) -> None:
        self._file = folder / "tokenizer.json"
        self.size = size
        self.marks = control_tokens(folder, str(folder))
        spec = read_json(self._file, dict[str, Any])
        self.special = [token["id"] for token in spec["added_tokens"] if token["special"]]
        self.decoder = Tokenizer.from_str(json.dumps(spec))
        # It knows no control token, so no text can spell one.
        self._plain = Tokenizer.from_str(json.dumps(spec | {"added_tokens": [], "truncation": None}))

    def encode(self, pieces: list[str]) -> list[int]:
        tokens: list[int] = []
        for control, group in groupby(pieces, lambda piece: isinstance(piece, Mark) and piece in self.marks):
            if control:
                tokens += [self.marks[mark] for mark in group]
            else:
                tokens += self._plain.encode("".join(group), add_special_tokens=False).ids
        return tokens

    @cached_property
    def for_grammars(self) -> LLTokenizer:
        return LLTokenizer(self.decoder.to_str(), n_vocab=self.size, eos_token=self.marks[END])


class _Sampler:
    """Picks each token of one reply, within the settings and the output schema."""

    def __init__(self, view: View, vocabulary: Vocabulary) -> None:
        marks, may_call = vocabulary.marks, bool(view.tools) and view.tool_choice != "none"
        self._temperature = view.settings.temperature or 0.0
        self._options = sampling(view.settings)
        self._random = np.random.default_rng(self._options.seed)
        unwanted = [THINK, RESULT, END_RESULT] + ([] if may_call else [CALL])
        self._banned = [token for token in vocabulary.special if token != marks[END]]
        self._banned += [marks[mark] for mark in unwanted if mark in marks]
        self._end_think = [marks[END_THINK]] if END_THINK in marks else []
        self._call = marks.get(CALL) if may_call else None
        self._must_call = view.tool_choice == "required"
        # A call must stay possible, and it can be told from an answer only where one token opens it.
        self._grammar = None if may_call and self._call is None else _grammar(view, vocabulary)

    def pick(self, logits: Floats, thinking: bool) -> int:
        logits[self._banned] = -np.inf
        if thinking:
            return self._draw(logits)
        logits[self._end_think] = -np.inf
        if self._must_call and self._call is not None:
            self._must_call, self._grammar = False, None
            return self._call
        if self._grammar is None:
            return self._draw(logits)
        allowed = np.frombuffer(self._grammar.compute_logit_bias(), np.uint8)[: len(logits)] > 0
        if self._call is not None:
            allowed[self._call] = True
        token = self._draw(np.where(allowed, logits, -np.inf))
        if token == self._call or not self._grammar.consume_token(token):
            self._grammar = None
        self._call = None  # only the first token may open a call
        return token

    def _draw(self, logits: Floats) -> int:
        likeliest = int(logits.argmax())
        # SmolLM3 spreads the odds of a call over hundreds of unrelated tokens, so sampling would spoil it.
        if self._temperature <= 0 or likeliest == self._call:
            return likeliest
        best = np.argsort(-logits)[: self._options.top_k]
        odds = np.exp((logits[best].astype(np.float64) - logits[best[0]]) / self._temperature)
        odds = odds[: np.searchsorted(odds.cumsum(), self._options.top_p * odds.sum()) + 1]
        return int(best[self._random.choice(len(odds), p=odds / odds.sum())])


def _grammar(view: View, vocabulary: Vocabulary) -> LLMatcher | None:
    """None too for a schema that cannot be compiled. The loop validates every answer in any case."""
    if view.output is None:
        return None
    grammar = LLMatcher.grammar_from_json_schema(view.output, overrides=_JSON_STYLE)
    matcher = LLMatcher(vocabulary.for_grammars, grammar, log_level=0)
    return None if matcher.is_error() else matcher


class LoadedModel:
    """A model in memory, which remembers the tokens that it read last."""

    def __init__(self, folder: Path) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # it reports home unless this is set before the import
        import onnxruntime_genai as genai  # type: ignore[import-untyped]

        self._info = model_info(folder)
        self._vocabulary = Vocabulary(folder, self._info.vocab_size)
        config = genai.Config(str(folder))
        if threads := cores():  # left alone it takes half of the processors, as if each core had two
            session = {"intra_op_num_threads": threads}
            config.overlay(json.dumps({"model": {"decoder": {"session_options": session}}}))
        self._model = genai.Model(config)
        options = genai.GeneratorParams(self._model)
        options.set_search_options(max_length=self._info.window)
        self._generator = genai.Generator(self._model, options)
        self._seen: list[int] = []

    def reply(self, view: View, emit: Emit, check: Callable[[], None] = lambda: None) -> Reply:
        """`check` is called between steps, and raises to abandon the reply."""
        tokens = self._vocabulary.encode(render(view, self._info.thinks))
        if len(tokens) >= (window := self._info.window):
            message = f"The prompt has {len(tokens):,} tokens, and the local model's window is {window:,}."
            raise ModelError(message, "overflow", window=window)
        reused = self._rewind(tokens)
        self._prefill(tokens[reused:], emit, check)
        parser = OutputParser(emit, bool(view.tools), thinking=self._info.thinks and reasons(view))
        stop, written = self._write(view, parser, check)
        parts = parser.finish()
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

    def _write(self, view: View, parser: OutputParser, check: Callable[[], None]) -> tuple[StopReason, int]:
        sampler, stream = _Sampler(view, self._vocabulary), DecodeStream(skip_special_tokens=False)
        written = 0
        while True:
            check()
            token = sampler.pick(self.logits(), parser.thinking)
            written += 1
            if token == self._vocabulary.marks[END]:
                return "end", written
            parser.feed(stream.step(self._vocabulary.decoder, token) or "")
            if parser.called:
                return "tools", written
            if written >= (view.settings.max_tokens or _MAX_TOKENS):
                return "truncated", written
            if len(self._seen) + 1 >= self._info.window:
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


def cores(system: Path = Path("/sys")) -> int | None:
    """The physical cores that this process may use, within its container's quota. None if unknown."""
    if sys.platform != "linux":
        return None
    try:
        lists = (f"devices/system/cpu/cpu{n}/topology/thread_siblings_list" for n in os.sched_getaffinity(0))
        physical = len({(system / each).read_text() for each in lists})
    except OSError:
        return None
    return min(physical, _quota(system), _MOST_CORES)


def _quota(system: Path) -> int:
    try:
        allowed, period = (system / "fs/cgroup/cpu.max").read_text().split()
        return max(1, int(allowed) // int(period))
    except (OSError, ValueError):  # no such file, or "max"
        return _MOST_CORES
