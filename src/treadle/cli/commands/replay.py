"""`treadle export`, `replay` and `fork`."""

import os
from functools import partial
from pathlib import Path
from typing import Any

import click
from msgspec.structs import asdict, replace

from treadle.cli import options
from treadle.cli.runner import display_for, drive
from treadle.cli.signals import in_loop
from treadle.cli.terminal import keyboard, output, words
from treadle.cli.terminal.outcome import conclude
from treadle.cli.terminal.styled import Line, Span, Style, block, dim, table
from treadle.config.agent_file import stated
from treadle.core.apply import begin
from treadle.core.errors import ConfigError
from treadle.core.setup import AgentSource
from treadle.core.state import last_setup
from treadle.replay import export as files
from treadle.replay.export import Journals
from treadle.replay.fork import branch
from treadle.replay.playback import Playback
from treadle.replay.player import Player
from treadle.replay.redact import Redactor
from treadle.replay.report import Difference, Report
from treadle.runtime.routing import default_model

_MODEL_OPTIONS = {"model", "base_url"}
_SIDES: dict[str, Style] = {"-": "red", "+": "green"}


@click.command()
@click.argument("run")
@click.option("-o", "--output", "path", default="-", metavar="FILE", help="By default, standard output.")
@options.redact_option
@options.store_option
@options.json_option
@in_loop
async def export(run: str, path: str, redact: tuple[str, ...], store: str | None, as_json: bool) -> None:
    """Write a run and its sub-agents to one JSON Lines file, without secrets."""
    journals = await files.load(run, store)
    if path == "-":
        output.write(files.dumps(journals, redact).decode())
        return
    files.write(journals, path, redact, store)
    root, events = next(iter(journals)), sum(map(len, journals.values()))
    if as_json:
        output.write_json({"run": root, "file": path, "runs": len(journals), "events": events})
    else:
        output.tell(
            f"Wrote {words.count(len(journals), 'run')} and {words.count(events, 'event')} to {path}."
        )


@click.command()
@click.argument("source", metavar="RUN|FILE|FOLDER")
@options.agent_options
@click.option("--live-tools", is_flag=True, help="Run the current tools. Their effects really happen.")
@click.option("--live-model", is_flag=True, help="Ask the model again, and compare its calls. No tool runs.")
@click.option("--same-answers", is_flag=True, help="With --live-model: an answer that changed fails.")
@options.redact_option
@options.store_option
@options.json_option
@in_loop
async def replay(
    source: str,
    given: AgentSource,
    live_tools: bool,
    live_model: bool,
    same_answers: bool,
    redact: tuple[str, ...],
    store: str | None,
    as_json: bool,
) -> int:
    """Take the current agent through a recorded run, and show the first difference.

    It needs no network and no key, and no tool runs. Exits 0 if all matches, and 1 if not.
    """
    own = not (files.is_file(source) or os.path.isdir(source))
    journals = None if os.path.isdir(source) else await files.load(source, store)
    origin = _current_agent(journals, given, default_model()) if journals and own else None
    if journals and own and live_tools:
        _enter_workspace(journals)
    agent = options.load(origin or given, lenient=not live_tools)
    named = origin or given.file or given.options.keys() - _MODEL_OPTIONS

    async def play(journals: Journals) -> Report:
        playback = Playback(journals, Redactor(redact), live_tools, live_model, same_answers)
        player = Player(playback, own=own, stand_in=agent)
        return await player.replay(agent if named else None)

    if live_tools and named and not live_model:
        output.tell("Today's tools will run, and their effects are real.", "yellow")
    if journals is None:
        found = ((path, _read(path)) for path in _recordings(source))
        results = {path: each if isinstance(each, str) else await play(each) for path, each in found}
        return _conclude_suite(results, Path(source), as_json)
    report = await play(journals)
    if as_json:
        output.write_json(_as_json(report))
    else:
        output.write_lines(_lines(report))
        output.tell("\n".join(report.notes), "dim")
    return 0 if report.matches else 1


def _current_agent(journals: Journals, given: AgentSource, model: str | None = None) -> AgentSource | None:
    """The agent for a run of the store. What another agent file states beats the options of that run."""
    setup = last_setup(files.root(journals))
    if (old := setup.origin) and given.file not in (None, old.file):
        keys = stated(given.file).keys() - {"limits"}  # those add to a file's, as `allow` does
        kept = {key: value for key, value in old.options.items() if key not in keys}
        setup = replace(setup, origin=replace(old, options=kept))
    return options.merged(setup, given, model)


def _recordings(folder: str) -> list[Path]:
    if paths := sorted(path for path in Path(folder).rglob("*") if path.suffix.lower() == ".jsonl"):
        return paths
    raise ConfigError(f"{folder} holds no .jsonl file. Add one with `treadle export RUN -o FILE`.")


def _read(path: Path) -> Journals | str:
    """One damaged file does not hide how the others fare."""
    try:
        return files.read(path)
    except ConfigError as error:
        return str(error)


def _conclude_suite(results: dict[Path, Report | str], folder: Path, as_json: bool) -> int:
    reports = [each for each in results.values() if isinstance(each, Report)]
    matching = sum(report.matches for report in reports)
    if as_json:
        output.write_json([{"file": str(path)} | _as_json(each) for path, each in results.items()])
    else:
        lines: list[Line] = []
        for path, each in results.items():
            if isinstance(each, str) or not each.matches or each.changed_answers:
                lines += [
                    [Span(str(path), "bold")],
                    *(block(each) if isinstance(each, str) else _lines(each)),
                    [],
                ]
        rows = [[str(path.relative_to(folder)), *_cells(each)] for path, each in results.items()]
        lines += table(["FILE", "RESULT", ">TURNS", "FIRST DIFFERENCE"], rows)
        changed = sum(report.matches and bool(report.changed_answers) for report in reports)
        total = f"{matching - changed} of {words.count(len(results), 'recording')} matched."
        if changed:
            total += f" {changed:,} made the same calls but gave another answer, which was not judged."
        output.write_lines([*lines, [], [total]])
        output.tell("\n".join({note: None for report in reports for note in report.notes}), "dim")
    return 2 if len(reports) < len(results) else int(matching < len(reports))


def _cells(result: Report | str) -> Line:
    if isinstance(result, str):
        return [Span("unreadable", "red"), "", ""]
    if result.difference is None:
        return [_agreement(result), str(result.turns), ""]
    return [Span("diverges", "red"), str(result.turns), result.difference.kind]


def _agreement(report: Report) -> Span:
    return Span("same calls, other answer", "yellow") if report.changed_answers else Span("matches", "green")


def _lines(report: Report) -> list[Line]:
    answers = [line for each in report.changed_answers for line in _shown(Span("changed", "yellow"), each)]
    if report.difference is None:
        totals = words.dotted(words.count(report.turns, "turn"), words.count(report.runs, "run"))
        return [*answers, [_agreement(report), dim(f" · {totals} · run {report.run}")]]
    return [*answers, *_shown(Span("diverges", "red"), report.difference)]


def _shown(word: Span, difference: Difference) -> list[Line]:
    diff = [[Span(line, _SIDES.get(line[0], ""))] for line in difference.diff.split("\n")]
    return [[word, f" at {difference.title}", dim(f" · run {difference.run}")], *diff]


def _as_json(result: Report | str) -> dict[str, Any]:
    if isinstance(result, str):
        return {"matches": False, "error": result}
    found = result.difference
    return (
        {"matches": result.matches}
        | asdict(result)
        | {"difference": found and asdict(found) | {"diff": found.diff}}
        | {"changed_answers": [asdict(each) | {"diff": each.diff} for each in result.changed_answers]}
    )


@click.command()
@click.argument("source", metavar="RUN|FILE")
@click.argument("prompt", required=False)
@click.option(
    "--turn", type=int, required=True, metavar="N", help="The turn to take again. Those before it are kept."
)
@options.dry_run_option
@options.agent_options
@options.attach_option
@options.driving_options
@in_loop
async def fork(
    source: str,
    prompt: str | None,
    turn: int,
    dry_run: bool,
    given: AgentSource,
    attach: tuple[str, ...],
    store: str | None,
    as_json: bool,
    quiet: bool,
) -> int:
    """Start a new run from turn N of an old one, with another message, model or agent file.

    PROMPT replaces the message that led to that turn, or is added if none did.
    """
    journals, own = await files.load(source, store), not files.is_file(source)
    said = [] if prompt is None else [await keyboard.text_of(prompt)]
    pieces: list[str | Path] = [*said, *(Path(each).absolute() for each in attach)]
    origin = _current_agent(journals, given) if own else None
    named = origin or given.file or given.options.keys() & {"tools", "mcp", "skills"}
    if not named and _had_an_agent(journals):
        raise ConfigError(
            f"{source} has tools or instructions, and no agent file to take them from. "
            "Name one with -a AGENT.md, or give --tools."
        )
    if own:
        _enter_workspace(journals)
    agent = options.load(origin or given)
    work = partial(branch, journals, turn, pieces or None, agent, own=own, dry_run=dry_run)
    return conclude(await drive(work, store, display_for(quiet)), as_json, quiet)


def _had_an_agent(journals: Journals) -> bool:
    setup = last_setup(files.root(journals))
    return bool(setup.instructions or any(not spec.deferred for spec in setup.tools))


def _enter_workspace(journals: Journals) -> None:
    """Tools find relative paths where they did before, if that place is still there."""
    os.chdir(files.folder_of(begin(files.root(journals)[0]).start, own=True))
