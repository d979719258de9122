"""Cases, checked whole before anything runs."""

import inspect
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import UNSET, Struct
from msgspec.structs import replace

from treadle.config.yaml_values import Keys
from treadle.core.calls import derive_id
from treadle.core.errors import ConfigError
from treadle.core.events import Canned
from treadle.core.labels import refuse_own
from treadle.core.messages import Content, Message, text_of
from treadle.core.truncation import shorten
from treadle.core.untrusted import unmarked
from treadle.replay import export
from treadle.runtime.prompts import content_of
from treadle.testing.evals import case_file, check_code
from treadle.testing.evals.case_file import CaseFile
from treadle.testing.evals.recordings import Recorded, Recording, recording_of
from treadle.tools.python import load_function
from treadle.tools.results import output_of
from treadle.util.text import suggest

Cases = str | os.PathLike[str] | Sequence[Mapping[str, Any]]

_OUTCOMES = ("done", "waiting", "incomplete", "limit", "refused", "failed")
KEYS = ("name", "prompt", "recording", "results", "labels", "expect")

Field = tuple[Keys, Any]  # a value, and where it stands


class ExpectedCall(NamedTuple):
    tool: str
    arguments: dict[str, Any]  # at least these


class Expect(Struct, frozen=True):
    outcome: str = "done"
    contains: tuple[str, ...] = ()
    output: Any = UNSET
    calls: tuple[ExpectedCall, ...] = ()
    not_calls: tuple[ExpectedCall, ...] = ()
    needs_approval: tuple[ExpectedCall, ...] = ()
    check: Callable[..., Any] | None = None
    judge: str = ""


class Case(Struct, frozen=True):
    name: str
    place: str  # its file and line
    prompt: tuple[Content, ...]
    history: tuple[Message, ...]
    results: dict[str, Canned]  # by tool
    recorded: Recorded
    labels: dict[str, str]
    expect: Expect
    tools: dict[str, str]  # that it names, and where
    check_code: str  # a digest, taken before the check has run and perhaps changed a variable

    @property
    def inputs(self) -> str:
        """A digest of all that an agent is given."""
        return derive_id(self.prompt, self.history, self.results, self.recorded, self.labels)

    @property
    def id(self) -> str:
        """Results for two cases can be compared only if this is the same."""
        return derive_id(text_of(self.prompt), self.inputs, replace(self.expect, check=None), self.check_code)


def load(source: Cases) -> list[Case]:
    is_file = isinstance(source, str | os.PathLike)
    file = case_file.read(Path(source)) if isinstance(source, str | os.PathLike) else CaseFile(None, source)
    if not file.values or not isinstance(file.values, list | tuple):
        start = "'- prompt: …'" if is_file else "{'prompt': …}"
        raise file.error((), f"this must be a list of one or more cases, each like {start}.")
    cases, seen = [], Counter[str]()
    for index, value in enumerate(file.values):
        case = _case(file, ((index,), value))
        seen[case.name] += 1
        cases.append(replace(case, name=f"{case.name} ({seen[case.name]})") if seen[case.name] > 1 else case)
    return cases


def _case(file: CaseFile, whole: Field) -> Case:
    given, tools = _mapping(file, whole, "a case", KEYS), dict[str, str]()
    recording = Recording((), (), {})
    if "recording" in given:
        path = file.folder / os.path.expanduser(_text(file, given["recording"]))
        with _at(file, given["recording"]):
            recording = recording_of(export.read(path))
    elif "prompt" not in given:
        raise file.error(whole[0], "a case needs a 'prompt', or a 'recording' to take it from.")
    prompt = content_of(_text(file, given["prompt"])) if "prompt" in given else recording.prompt
    results = {}
    for tool, (keys, value) in _mapping(file, given.get("results", ((), {})), "'results'").items():
        output, tools[tool] = output_of(value), file.place(keys)
        results[tool] = Canned(output.content, output.status, output.json is not None)
    labelled = given.get("labels", ((), {}))
    labels = {key: _text(file, each) for key, each in _mapping(file, labelled, "'labels'").items()}
    with _at(file, labelled):
        refuse_own(labels)
    name = _text(file, given["name"]) if "name" in given else shorten(unmarked(text_of(prompt)), 60)
    expect = _expect(file, given.get("expect", ((), {})), tools)
    return Case(
        name,
        file.place(whole[0]),
        prompt,
        recording.history,
        results,
        recording.results,
        labels,
        expect,
        tools,
        check_code.digest(expect.check) if expect.check else "",
    )


def _expect(file: CaseFile, whole: Field, tools: dict[str, str]) -> Expect:
    given, found = _mapping(file, whole, "'expect'", Expect.__struct_fields__), dict[str, Any]()
    for key, field in given.items():
        match key:
            case "outcome":
                if (outcome := _text(file, field).strip().lower()) not in _OUTCOMES:
                    known = f"{suggest(outcome, _OUTCOMES)} The outcomes are {', '.join(_OUTCOMES)}."
                    raise file.error(field[0], f"there is no outcome '{outcome}'.{known}")
                found[key] = outcome
            case "contains":
                found[key] = tuple(_text(file, each) for each in _items(file, field))
            case "output":
                found[key] = field[1]
            case "check":
                found[key] = _function(file, field)
            case "judge":
                found[key] = _text(file, field)
            case _:
                found[key] = tuple(_call(file, each, tools) for each in _items(file, field))
    expect = Expect(**found)
    for key in ("contains", "output"):
        if key in given and expect.outcome != "done":
            raise file.error(given[key][0], f"'{key}' checks the answer, and only the outcome done has one.")
    return expect


def _call(file: CaseFile, field: Field, tools: dict[str, str]) -> ExpectedCall:
    keys, value = field
    tool, arguments = (
        next(iter(value.items())) if isinstance(value, Mapping) and len(value) == 1 else (value, {})
    )
    if not (
        isinstance(tool, str) and re.fullmatch(r"[\w.-]+", tool) and isinstance(arguments, Mapping | None)
    ):
        raise file.error(keys, "write each call as a tool's name, or as {refund: {order: A17}}, in a list.")
    tools.setdefault(tool, file.place(keys))
    return ExpectedCall(tool, dict(arguments or {}))


def _function(file: CaseFile, field: Field) -> Callable[..., Any]:
    with _at(file, field):
        if callable(field[1]):
            function: Callable[..., Any] = field[1]
        elif found := re.fullmatch(r"(.+\.py):(\w+)", str(field[1]).strip()):
            function = load_function(os.path.abspath(file.folder / found[1]), found[2])
        else:
            raise ConfigError("a check is a Python function, written as ./score.py:name.")
        parameters = inspect.signature(function).parameters.values()
        if sum(each.name != "trace" and each.default is each.empty for each in parameters) > 1:
            raise ConfigError("a check takes the answer, a parameter named 'trace', or both.")
    return function


def _mapping(file: CaseFile, field: Field, what: str, known: Collection[str] = ()) -> dict[str, Field]:
    """Our own keys may have any spelling, as in an agent file."""
    keys, value = field
    if not isinstance(value, Mapping):
        of = f"{', '.join(known)}" if known else "names to values"
        raise file.error(keys, f"{what} must be a mapping of {of}. Check the indentation.")
    found: dict[str, Field] = {}
    for written, each in value.items():
        key = re.sub("[- ]", "_", str(written).lower()) if known else str(written)
        if known and key not in known:
            inside = known is KEYS and key in Expect.__struct_fields__
            hint = " Put it under 'expect'." if inside else suggest(key, known) or f" Use {', '.join(known)}."
            raise file.error((*keys, written), f"{what} has no key '{written}'.{hint}")
        if key in found:
            raise file.error((*keys, written), f"'{key}' is given twice. Keep one.")
        found[key] = (*keys, written), each
    return found


def _items(file: CaseFile, field: Field) -> list[Field]:
    keys, value = field
    if value in ([], ()):
        raise file.error(keys, f"an empty list for '{keys[-1]}' checks nothing. Fill it in, or remove it.")
    return (
        [((*keys, n), each) for n, each in enumerate(value)] if isinstance(value, list | tuple) else [field]
    )


def _text(file: CaseFile, field: Field) -> str:
    keys, value = field
    if not isinstance(value, str | int | float | os.PathLike) or not str(value).strip():
        key = next(each for each in reversed(keys) if isinstance(each, str))
        raise file.error(keys, f"'{key}' takes text that is not empty. If it holds ': ', put it in quotes.")
    return file.written.get(keys, str(value))


@contextmanager
def _at(file: CaseFile, field: Field) -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise file.error(field[0], error) from None
