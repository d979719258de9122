"""One script in Monty, a Python subset that runs in a process of its own and can reach nothing but us.

A script does the same every time that it is given the same results, in the same groups: its random numbers
are seeded, and its clock shows the time of its latest result.
"""

import json
import os
import re
import signal
import sys
import threading
from collections.abc import Iterable, Sequence
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from decimal import Decimal
from typing import Any

import msgspec
import pydantic_monty as monty

from treadle.core.events import CallFinished
from treadle.core.messages import Call, ToolSpec
from treadle.core.ports.tool import Output
from treadle.core.scripts import source_of
from treadle.core.setup import Limits
from treadle.core.state import SLEEP, InnerResult
from treadle.tools.code import prelude
from treadle.tools.code.signatures import functions, parameters
from treadle.tools.results import clean
from treadle.util import words
from treadle.util.json_schema import properties_of
from treadle.util.text import listed, suggest

MOST_CHARACTERS = 1_000_000  # of a script's output, and of one call's arguments

_MEGABYTE = 2**20
_HIGHEST = 10**8  # of any limit, since Monty's numbers have a fixed width
_TOO_LONG = f"The script was stopped: its output may be at most {MOST_CHARACTERS:,} characters. Print less."
_NO_CALLS = "\n[The script called no tool. If it should have, check that it awaits each async function.]"
_NO_FILES = "A script has no files of its own. It can reach them only through a tool."


class Crashed(Exception):
    """The interpreter's process died. The script can be run again."""


class _Stop(Exception):
    """Ends the script, which cannot catch it."""


class Interpreter:
    """Its methods block, so call them in a thread. Only `close` may overlap with another.

    Monty's async interface is of no use: its own threads can abort a process that exits soon after.
    """

    def __init__(self, code: str, specs: Iterable[ToolSpec], limits: Limits, seed: str, now: float) -> None:
        self._code, self._tools, self._limits = source_of(code), functions(specs), limits
        self._seed, self._now = seed, now
        self.output: Output | None = None  # once it has ended
        self.heard = 0  # results so far
        self._session: monty.MontySession | None = None
        self._waiting: monty.FutureSnapshot | None = None
        self._made: dict[int, Call] = {}  # since it last waited, by Monty's id
        self._futures: dict[str, int] = {}  # Monty's id for each earlier call
        self._sent = 0  # characters, in the arguments of all its calls
        self._printed: list[str] = []
        self._room = MOST_CHARACTERS
        self._opened, self._busy = ExitStack(), threading.Lock()
        self._process: int | None = None
        self._closed = False

    @property
    def calls(self) -> int:
        """How many have been given ids."""
        return len(self._futures)

    def advance(self, results: Sequence[InnerResult]) -> list[Call]:
        """Run until it waits or ends. Returns its new calls, whose ids `identify` must be given."""
        self._made, self.heard = {}, self.heard + len(results)
        with self._busy:
            if self.output is None and not self._closed:
                try:
                    self._run(self._resume(self._waiting, results) if self._waiting else self._start())
                except _Stop as stop:
                    self.stop(str(stop))
                except monty.MontyError as error:
                    self.stop(self._explain(error))
        return list(self._made.values()) if self.output is None else []

    def identify(self, calls: Sequence[Call]) -> None:
        self._futures.update(zip((call.id for call in calls), self._made, strict=False))

    def stop(self, why: str) -> None:
        """A script that has failed already keeps its own reason."""
        if self.output is None or self.output.status == "ok":
            self.output = Output.of(self._after_printing(why), "error")

    def close(self) -> None:
        """End the process, even in the middle of a computation."""
        self._closed = True
        if self._busy.locked():
            self._kill()
        with self._busy:
            self._opened.close()

    def _kill(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with suppress(ProcessLookupError):
                os.kill(process, getattr(signal, "SIGKILL", signal.SIGTERM))

    def _start(self) -> monty.SyncSnapshot:
        pool = self._opened.enter_context(monty.Monty(min_processes=0, max_processes=1))
        checkout = pool.checkout(
            limits={
                "max_feed_duration_secs": min(self._limits.script_time, _HIGHEST),
                "max_memory": min(self._limits.script_memory, _HIGHEST) * _MEGABYTE,
                # Each look at the clock is a suspension too.
                "max_suspensions": 10 * min(self._limits.script_calls, _HIGHEST) + 50_000,
            },
            os_policy={"datetime": "call_host", "sleep": "call_host", "random_start": {"seed": self._seed}},
        )
        session = self._session = self._opened.enter_context(checkout)
        session.feed_run(prelude.source(name for name in self._tools if name in self._code))
        self._process = session.worker_pid
        if self._closed:  # before there was a process to kill
            raise _Stop
        return session.feed_start(self._code, print_callback=self._print)

    def _resume(self, waiting: monty.FutureSnapshot, results: Sequence[InnerResult]) -> monty.SyncSnapshot:
        wanted, settled = set(waiting.pending_call_ids), {}
        for each in results:
            tool, result = each.call.tool, each.event
            if result.status == "skipped":
                raise _Stop(f"The script was stopped at {tool}. {words.content(result.content)}")
            self._now = max(self._now, result.at)
            if (future := self._futures[result.call]) in wanted:  # or the task that made it was cancelled
                settled[future] = _settled(tool, result)
        return waiting.resume(settled) if settled else waiting

    def _run(self, at: monty.SyncSnapshot) -> None:
        while not isinstance(at, monty.FutureSnapshot | monty.MontyComplete):
            if isinstance(at, monty.NameLookupSnapshot):
                at = at.resume()
            else:
                answer = self._answer(at)
                at = at.resume_not_handled() if answer is None else at.resume(answer)
        if self._room < 0:
            raise _Stop(_TOO_LONG)
        if isinstance(at, monty.FutureSnapshot):
            self._waiting = at
        else:
            self._end(self._spelt(at.output))

    def _end(self, value: str) -> None:
        assert self._session is not None
        unstarted = self._session.feed_run(prelude.UNAWAITED)  # a script can put any value in that list
        names = [name for name in unstarted if isinstance(name, str) and name in self._tools]
        if left := [*names, *(call.tool for call in self._made.values())]:
            which = f"its call of {left[0]}" + f" and {len(left) - 1:,} more" * (len(left) > 1)
            raise _Stop(f"{value}\nThe script did not await {which}, so that did not run.".lstrip())
        text = self._after_printing(value) or "(no output)"
        self.output = Output.of(text + _NO_CALLS * self._skipped_its_calls())

    def _skipped_its_calls(self) -> bool:
        """A script that never awaits its `main()` ends well, and may even print that it has paid."""
        return not self.calls and not self._tools.keys().isdisjoint(re.findall(r"\b(\w+)\(", self._code))

    def _answer(self, at: monty.FunctionSnapshot) -> monty.ExternalResult | None:
        """None for what a script may not have, such as the environment."""
        match name := at.function_name, at.args:
            case prelude.HOST_CALL, (str(function), tuple(values), dict(named)) if function in self._tools:
                return self._call(at.call_id, self._tools[function], values, named)
        if not at.is_os_function:
            return {"exception": NameError(f"name '{name}' is not defined.{suggest(name, self._tools)}")}
        if name == "asyncio.sleep" and (sleep := self._tools.get(SLEEP)) and sleep.source == "treadle":
            return self._call(at.call_id, sleep, at.args[:1], {})
        if name in ("asyncio.sleep", "time.sleep"):
            return {
                "exception": RuntimeError("A script can wait only by awaiting the tool sleep, if it has it.")
            }
        if name.lower() == "open" or name.startswith("Path."):
            return {"exception": OSError(_NO_FILES)}
        if name == "time.time":
            return {"return_value": self._now}
        if name in ("datetime.now", "date.today"):
            zone = at.args[0] if at.args else None
            now = datetime.fromtimestamp(self._now, zone or UTC).replace(tzinfo=zone)
            return {"return_value": now if name == "datetime.now" else now.date()}
        return None

    def _call(
        self, future: int, spec: ToolSpec, values: tuple[Any, ...], named: dict[str, Any]
    ) -> monty.ExternalResult:
        names = parameters(spec)
        arguments = dict(zip(names.values(), values, strict=False))
        arguments |= {names.get(name, name): value for name, value in named.items()}
        if len(arguments) != len(values) + len(named):
            return {"exception": TypeError(f"{spec.name}: It takes keyword arguments: {', '.join(names)}")}
        if _is_larger(arguments, MOST_CHARACTERS):
            why = f"A call's arguments are at most {MOST_CHARACTERS:,} characters."
            return {"exception": ValueError(f"{spec.name}: {why}")}
        try:
            text = _encode({name: _as_taken(spec, name, value) for name, value in arguments.items()})
        except (TypeError, ValueError, RecursionError) as error:
            return {"exception": TypeError(f"{spec.name}: Its arguments must be plain data: {error}")}
        if prelude.SPELT_CALL in text:
            return {"exception": TypeError(f"{spec.name}: An argument is a call that was not awaited.")}
        if self.calls + len(self._made) >= (most := self._limits.script_calls):
            raise _Stop(f"The script was stopped: it may make at most {most:,} calls (limits.script_calls).")
        self._sent += len(text)
        if self._sent > self._limits.script_memory * _MEGABYTE:
            raise _Stop(self._too_large())
        self._made[future] = Call("", spec.name, text)
        return {"future": ...}

    def _print(self, stream: str, text: str) -> None:
        self._printed.append(text[: max(self._room, 0)])
        self._room -= len(text)
        if self._room < 0:
            self._kill()  # Monty would run on past an exception from here

    def _spelt(self, value: object) -> str:
        if _is_larger(value, self._room):
            raise _Stop(_TOO_LONG)
        with suppress(TypeError, ValueError, RecursionError):
            return "" if value is None else value if isinstance(value, str) else _encode(value)
        try:
            return repr(value)
        except (ValueError, RecursionError):
            raise _Stop("The script ran to its end, but its last value is too large to show.") from None

    def _after_printing(self, text: str) -> str:
        return clean("\n".join(filter(None, ["".join(self._printed).rstrip("\n"), text])))

    def _explain(self, error: monty.MontyError) -> str:
        if self._room < 0:
            return _TOO_LONG
        if isinstance(error, monty.MontyCrashedError):
            if error.timed_out:
                return self._too_slow()
            raise Crashed(str(error))
        if not isinstance(error, monty.MontyRuntimeError | monty.MontySyntaxError):
            return f"The script was stopped: {error}"
        said = error.display("type-msg")
        if said.startswith("TimeoutError: feed time limit") or "suspension limit" in said:
            return self._too_slow()
        failed = (name for name, spec in self._tools.items() if f"Error: {spec.name}: " in said)
        trace = prelude.traceback(error.display()[:MOST_CHARACTERS], self._code, next(failed, None))
        return f"{trace}\n{self._too_large()}" if said.startswith("MemoryError: memory limit") else trace

    def _too_slow(self) -> str:
        seconds = self._limits.script_time
        return f"The script was stopped: it may compute for at most {seconds:g} seconds (limits.script_time)."

    def _too_large(self) -> str:
        size = self._limits.script_memory
        return f"The script was stopped: it may use at most {size:,} MB of memory (limits.script_memory)."


def _settled(tool: str, result: CallFinished) -> monty.ExternalSettledResult:
    text = words.content(result.content)
    if result.status != "ok":
        return {
            "exception": (PermissionError if result.status == "denied" else RuntimeError)(f"{tool}: {text}")
        }
    if result.is_json:
        with suppress(msgspec.DecodeError, RecursionError):  # a mask may stand where a number did
            return {"return_value": msgspec.json.decode(text)}
    return {"return_value": text}


def _as_taken(spec: ToolSpec, name: str, value: object) -> object:
    """A Decimal is text in JSON, which a parameter that is a number would refuse."""
    schema = properties_of(spec.parameters).get(name)
    if not (isinstance(value, Decimal) and isinstance(schema, dict)):
        return value
    choices = [each for each in schema.get("anyOf", [schema]) if isinstance(each, dict)]
    kinds = [kind for each in choices for kind in listed(each.get("type", "string"))]
    if "string" in kinds or not value.is_finite() or value.adjusted() >= sys.float_info.max_10_exp:
        return value
    return float(value) if "number" in kinds or value != value.to_integral_value() else int(value)


def _encode(value: object) -> str:
    """msgspec alone would write NaN as null, which a tool may take for its default."""
    plain = msgspec.to_builtins(value, enc_hook=_fields)
    return json.dumps(plain, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _fields(value: object) -> Any:
    if isinstance(value, monty.MontyClassProxy):
        return value.attributes
    raise TypeError(f"JSON has no {type(value).__name__}")


def _is_larger(value: object, most: int) -> bool:
    """Than about so many characters. A value whose parts are shared may be vast once it is written out."""
    left = [value]
    while left and most >= 0:
        value = left.pop()
        value = value.attributes if isinstance(value, monty.MontyClassProxy) else value
        if isinstance(value, str | bytes):
            most -= len(value)
        elif isinstance(value, int):
            most -= value.bit_length() * 3 // 10
        elif isinstance(value, dict | list | tuple | set | frozenset):
            most -= 2 * len(value)
            left += [*value, *value.values()] if isinstance(value, dict) else value
    return most < 0
