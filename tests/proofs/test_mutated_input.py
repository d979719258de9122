"""Good input of each kind, changed at random. It is read, or refused with one of our own errors."""

import json
import math
import random
from base64 import b64encode
from contextlib import suppress
from pathlib import Path

import pytest
from support.wire_formats import chunk, frame
from support.wire_views import PNG, answered, question

from treadle import Agent, ConfigError, ModelError, Settings
from treadle.core.messages import Call, Reply, Text, Thought
from treadle.models import errors, remedies
from treadle.models.fitting import fit
from treadle.models.http.aws_stream import AwsEventStream
from treadle.models.local.parser import OutputParser
from treadle.models.profiles import Profile, changed
from treadle.models.wires import anthropic
from treadle.models.wires.wire import Target
from treadle.replay import export
from treadle.runtime.blocking import block_on
from treadle.testing import Trace, replay
from treadle.testing.evals import cases
from treadle.testing.evals.junit import junit
from treadle.testing.evals.results import Attempt, CaseResult, Evaluation, saved

ROUNDS = 60
ODD_VALUES = [None, True, 0, -1, 10**30, 1e308, "", " ", "x", "\0", "\ud800", "~x/y", "(", "${", "*", "a:b"]
ODD_VALUES += [[], {}, [None], [[]], [{}], {"x": None}, {"": []}, ["a", 1], "9" * 5000, "x" * 300]
ODD_TEXT = [
    *"\n\t\r\0 :,-#&*!|>'\"%@`{}[]()<>?\\/.\xa0\u2028\ufeff",
    ": ",
    "- ",
    "---\n",
    "&a ",
    "*a",
    "<<: ",
]
ODD_TEXT += [
    "!!int ",
    "!!float ",
    ".nan",
    ".inf",
    "1e999",
    "9" * 5000,
    "null",
    "${X}",
    "[" * 30,
    '{"a":' * 2000,
]


def mutated_text(rng, text):
    for _ in range(rng.randint(1, 3)):
        at, other = rng.randint(0, len(text)), rng.randint(0, len(text))
        new = rng.choice([rng.choice(ODD_TEXT), "", text[other : other + rng.randint(1, 40)]])
        text = text[:at] + new + text[at + rng.choice([0, 0, 1, 8]) :]
    return text


def mutated(rng, value):
    """With one value somewhere inside it replaced, by an odd one or a neighbour, or left out."""
    if not value or not isinstance(value, dict | list) or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    copy, keys = value.copy(), list(value if isinstance(value, dict) else range(len(value)))
    key, choice = rng.choice(keys), rng.random()
    if choice < 0.1:
        del copy[key]
    else:
        copy[key] = value[rng.choice(keys)] if choice < 0.2 else mutated(rng, value[key])
    return copy


def mutated_yaml(rng, value):
    """JSON is YAML too."""
    if rng.random() < 0.3:
        return mutated_text(rng, json.dumps(value, indent=1))
    return json.dumps(mutated(rng, value), indent=1)


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(errors="replace"))
    return path


SLACK = {"token": "xoxb-1", "secret": "s3cret-value", "approvers": {"U1": "ann"}}
NEW_FIELDS = {
    "profiles": {"my-*": {"temperature": "never", "efforts": ["low"], "omit": ["seed"], "like": "gpt-5"}},
    "settings": {"headers": {"X-Team": "search"}, "extra": {"seed": 1}},
    "workspace": {"path": "work/{run}", "setup": "true", "keep": "7d"},
    "include": ["AGENTS.md"],
    "guard": {"untrusted": ["a*"], "destinations": {"send": ["to"]}, "then": "deny"},
    "dry_run": True,
    "limits": {"outage": "6h", "script_time": "5s", "script_calls": 9},
    "middleware": [{"mask": ["card", {"account": "AC-\\d+"}]}, {"check_answer": {"rule": "Kind."}}],
    "attach": ["out/*.csv"],
    "tools": [
        "wait",
        {"shell": {"sandbox": {"network": ["a.org"], "read": ["~/a"], "credentials": {"T": "a.org"}}}},
    ],
    "agents": [{"path": "team", "tools": ["files"]}],
    "triggers": [
        {"slack": "C1", "users": ["U1"], **SLACK},
        {"webhook": "w", "secret": "s", "max_body": "2MB"},
    ],
    "notify": [{"slack": "#a", **SLACK}, {"command": "true", "link": {"name": "ann", "expires": "1d"}}],
    "deliver": [{"file": "out/{run}.md", "attempts": 2}],
}


def agent_file(rng, folder):
    write(folder / "team" / "a.md", "Help.")
    key = rng.choice(list(NEW_FIELDS))
    path = write(folder / "agent.md", f"---\n{key}: {mutated_yaml(rng, NEW_FIELDS[key])}\n---\nHelp.")
    with suppress(ConfigError):
        Agent.load(path)


SERVER = {"command": "server", "args": ["-v"], "env": {"KEY": "${{ secrets.KEY }}"}, "tools": ["find"]}
FOREIGN = {
    ".claude/agents/a.md": {
        "name": "reviewer",
        "description": "Use it when: code changed. <example>user: hi</example>",
        "tools": "Read, Grep, Bash(git diff:*), Agent(a, b), mcp__db__find",
        "disallowedTools": ["Write", "Bash(rm *)"],
        "model": "sonnet",
        "permissionMode": "plan",
        "maxTurns": 9,
        "effort": "high",
        "skills": ["style"],
        "mcpServers": ["slack", {"db": SERVER}],
    },
    ".github/agents/a.agent.md": {
        "name": "C++ Expert",
        "tools": ["read", "search/textSearch", "db/find"],
        "model": ["Claude Sonnet 4.6 (copilot)", "GPT-5"],
        "agents": ["helper"],
        "handoffs": [{"label": "Go"}],
        "mcp-servers": {"db": SERVER},
    },
}


def foreign_file(rng, folder):
    """It gains no tool that writes files, whatever is lost or garbled."""
    name, values = rng.choice(list(FOREIGN.items()))
    values = values | {(key := rng.choice(list(values))): mutated(rng, values[key])}
    front = "\n".join(f"{key}: {json.dumps(value)}" for key, value in values.items())
    front = mutated_text(rng, front) if rng.random() < 0.4 else front
    with suppress(ConfigError):
        spec = Agent.load(write(folder / name, f"---\n{front}\n---\nHelp.")).spec
        given = {tool for each in spec.toolsets for tool in getattr(each, "only", ())}
        assert "*" in front or given.isdisjoint({"write_file", "edit_file"})


CASE = {
    "name": "Refund",
    "prompt": "Refund A17.",
    "recording": "run.jsonl",
    "results": {"refund": {"ok": True}},
    "labels": {"user": "12"},
    "expect": {
        "outcome": "done",
        "contains": ["refunded"],
        "output": {"ok": 1.5},
        "calls": [{"refund": {"order": "A17"}}],
        "not_calls": ["pay"],
        "check": "./score.py:good",
        "judge": "It is kind.",
    },
}
FROZEN = Path(__file__).parents[1] / "compatibility"


def case_file(rng, folder):
    write(folder / "score.py", "def good(answer): return True")
    write(folder / "run.jsonl", (FROZEN / "1.jsonl").read_text())
    with suppress(ConfigError):
        assert all(case.id for case in cases.load(write(folder / "cases.yaml", mutated_yaml(rng, [CASE]))))


def saved_results(rng, folder):
    attempts = (Attempt("r1", "passed", output={"a": 1}), Attempt("r2", "failed", ("Wrong.",)))
    new = Evaluation("new", (CaseResult("one", "1", "cases.yaml:1", attempts),))
    with suppress(ConfigError):
        old = saved(write(folder / "old.json", mutated_yaml(rng, new.report())))
        found = Evaluation("new", new.cases, old)
        assert str(found) and json.dumps(found.report()) and junit(found)


def exported_run(rng, folder):
    lines = rng.choice(sorted(FROZEN.glob("**/*.jsonl"))).read_text().splitlines()
    at, other = rng.randrange(len(lines)), rng.randrange(len(lines))
    if (choice := rng.random()) < 0.2:
        lines[at] = mutated_text(rng, lines[at])
    elif choice < 0.4:
        lines[at], lines[other] = lines[other], rng.choice([lines[at], lines[other]])
    else:
        lines[at] = json.dumps(mutated(rng, json.loads(lines[at])))
    with suppress(ConfigError):
        journals = export.read(path := write(folder / "run.jsonl", "\n".join(lines)))
        assert sum(map(len, journals.values())) == len("\n".join(lines).strip().split("\n")) - 1
        Trace.of(path)
        export.dumps(journals)
        block_on(replay(path))


EVENTS = [
    {"type": "message_start", "message": {"content": [], "usage": {"input_tokens": 5}}},
    {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
    {"type": "content_block_delta", "index": 0, "delta": {"text": "Hello"}},
    {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 1}},
]


def bedrock_stream(rng, folder):
    """Each frame has a checksum, so a reply with damaged bytes is never taken for another reply."""
    frames, at, choice = [chunk(each) for each in EVENTS], rng.randrange(len(EVENTS)), rng.random()
    if choice < 0.3:
        payload = {"bytes": b64encode(json.dumps(EVENTS[at]).encode()).decode(), "message": "Slow down."}
        kinds = {"message_type": rng.choice(["event", "exception", "error"]), "event_type": "chunk"}
        frames[at] = frame(mutated_yaml(rng, payload).encode(errors="replace"), **kinds)
    elif choice < 0.6:
        frames[at] = chunk(mutated(rng, EVENTS[at]))
    else:
        place = rng.randrange(len(frames[at]))
        frames[at] = frames[at][:place] + rng.randbytes(rng.randint(0, 4)) + frames[at][place + 1 :]
    body, size = b"".join(frames), rng.choice([1, 7, 10_000])
    events, reader = (
        AwsEventStream(),
        anthropic.WIRE.reader(Target("bedrock", "x", Profile()), lambda _: None),
    )
    with suppress(ModelError):
        for start in range(0, len(body), size):
            for data in events.feed(body[start : start + size]):
                reader.feed(data)
        for data in events.close():
            reader.feed(data)
        assert reader.reply().text == "Hello" or choice < 0.6


REJECTIONS = [
    "Unsupported value: 'reasoning_effort' does not support 'max'. Supported values are: 'low', 'high'.",
    "max_tokens: 32,000 > 8192, which is the maximum (exclusive). tools.0.input_schema is invalid",
    "This model's maximum context length is 4096 tokens. You requested 9000 (8192 in the completion).",
    "messages.1.content.0.image: too large, exceeds 5 MB. function_declarations[9999].parameters: unknown",
    'Tool call ids should be of length 9, and roles must alternate. Invalid signature. "retryDelay": "7s"',
]


def rejection(rng, folder):
    settings = Settings(effort="max", temperature=1, extra={"top_k": 1})
    view = answered(question(settings=settings), Reply((Call("c1", "add"),), "tools"), PNG)
    error = {"error": {"message": mutated_text(rng, rng.choice(REJECTIONS)), "param": "top_k", "code": 400}}
    error = mutated(rng, error) if rng.random() < 0.3 else error
    body = mutated_text(rng, json.dumps(error)) if rng.random() < 0.3 else json.dumps(error)
    status = rng.choice([400, 400, 403, 404, 413, 429, 500])
    for found in (errors.from_response(status, {}, body.encode(errors="replace")), errors.from_stream(error)):
        assert len(str(found).encode()) < 5000
        said = getattr(found, "said", str(found).lower())
        overflow = remedies.of_overflow(said, found.window, Profile(), view) if found.window else ()
        for remedy in (*remedies.named(said, Profile(), view), *overflow):
            fit("model", changed(Profile(), [remedy.changes]), view)


def retry_after(rng, folder):
    good = rng.choice(["120", "1.5", "Wed, 21 Oct 2015 07:28:00 GMT", "Sun Nov  6 08:49:37 2094 +0100"])
    seconds = errors.asked_delay({rng.choice(["retry-after", "retry-after-ms"]): mutated_text(rng, good)})
    assert seconds is None or 0 <= seconds <= math.inf


def local_reply(rng, folder):
    """What it streams is what it returns, and a call in its tags is never text."""
    call = '{"name": "add", "arguments": {"a": 1}}'
    good = rng.choice(
        [f"Hm.</think>Adding. <tool_call>{call}</tool_call>", f"```json\n{call}\n```", "It is 2."]
    )
    written, size, deltas = mutated_text(rng, good), rng.choice([1, 3, 50]), []
    parser = OutputParser(deltas.append, tools=True, thinking=rng.random() < 0.5)
    for start in range(0, len(written), size):
        if not parser.called:
            parser.feed(written[start : start + size])
    parts = parser.finish()
    for kind, is_thought in ((Text, False), (Thought, True)):
        streamed = "".join(each.text for each in deltas if each.thought == is_thought)
        assert streamed == "".join(part.text for part in parts if isinstance(part, kind))
        assert is_thought or "<tool_call>" not in streamed


READERS = [
    *(agent_file, foreign_file, case_file, saved_results, exported_run),
    *(bedrock_stream, rejection, retry_after, local_reply),
]


@pytest.mark.parametrize("read", READERS)
def test_changed_input_is_read_or_refused(read, tmp_path):
    for seed in range(ROUNDS):
        read(random.Random(seed), tmp_path)
