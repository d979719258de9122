"""Text to tokens and back."""

import json
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from llguidance import LLTokenizer
from tokenizers import Tokenizer

from treadle.models.local.checkpoint import control_tokens
from treadle.models.local.prompt import END, Mark
from treadle.models.local.source import read_json


class Vocabulary:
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
