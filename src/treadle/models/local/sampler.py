"""Picks each next token, within the settings and the output schema."""

from typing import Any

import numpy as np
from llguidance import LLMatcher

from treadle.core.messages import View
from treadle.models.local.checkpoint import Floats
from treadle.models.local.prompt import CALL, END, END_RESULT, END_THINK, RESULT, THINK
from treadle.models.local.vocabulary import Vocabulary
from treadle.models.local.wire import sampling

# Given free white space, the model writes blanks until the limit.
_JSON_STYLE: Any = {
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    "lenient": True,
}


class Sampler:
    """Serves one reply."""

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
