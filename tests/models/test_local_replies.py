"""What the local model reads and how its replies are understood, on tiny models that recite a script."""

import json
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.tiny_model import byte_tokenizer, configuration, publish, publish_reciter, random_weights

from treadle.core.errors import ModelError
from treadle.core.events import Delta
from treadle.core.messages import (
    Assistant,
    Call,
    Result,
    Results,
    Settings,
    Text,
    Thought,
    ToolSpec,
    User,
    View,
)
from treadle.models.local import raw_request
from treadle.models.local.convert import convert
from treadle.models.local.inference import LoadedModel, cores
from treadle.models.local.parser import OutputParser
from treadle.models.local.prompt import render

TOOLS = (ToolSpec("add", "Add.", {"type": "object"}),)
QUESTION = (User((Text("Sum?"),)),)
BODY = '{"name":"add","arguments":{"a":1}}'
CALLING = ("Wait.", "<tool_call>", BODY, "</tool_call>", "Invented.")
SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}, "size": {"enum": ["S", "L"]}},
    "required": ["ok", "size"],
    "additionalProperties": False,
}


def load(published):
    convert(published, published, "tiny", lambda done, total: None)
    return LoadedModel(published)


def ask(engine, messages=QUESTION, **fields):
    return engine.reply(View("", messages, **fields), lambda event: None)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    return load(publish_reciter(tmp_path_factory.mktemp("caller"), *CALLING))


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    return load(publish(tmp_path_factory.mktemp("babbler"), configuration(), random_weights(configuration())))


def test_a_reply_stops_at_its_first_call_and_streams_only_its_text(caller):
    events = []
    reply = caller.reply(View("", QUESTION, TOOLS), events.append)
    assert (reply.stop, reply.text, reply.usage.output_tokens) == ("tools", "Wait.", 3)
    assert [(call.tool, call.arguments) for call in reply.calls] == [("add", '{"a":1}')]
    assert [event for event in events if isinstance(event, Delta)] == [Delta("Wait.")]


def test_no_call_is_made_when_text_alone_is_asked_for(caller):
    reply = ask(caller, tools=TOOLS, tool_choice="none")
    assert (reply.stop, reply.parts) == ("end", (Text("Wait."),))


def test_a_demanded_call_opens_the_reply(caller):
    reply = ask(caller, tools=TOOLS, tool_choice="required")
    assert (reply.stop, reply.text, [call.tool for call in reply.calls]) == ("tools", "", ["add"])


def test_the_output_limit_inside_a_call_is_truncation(caller):
    reply = ask(caller, tools=TOOLS, settings=Settings(max_tokens=2))
    assert (reply.stop, reply.text) == ("truncated", "Wait.")


def test_the_window_ends_a_reply_or_refuses_the_prompt(tmp_path):
    engine = load(publish_reciter(tmp_path, "la", "la", max_position_embeddings=200))
    reply = ask(engine)
    assert (reply.stop, reply.usage.tokens) == ("context_full", 200)
    with pytest.raises(ModelError) as caught:
        ask(engine, (User((Text("x" * 200),)),))
    assert (caught.value.fault, caught.value.window) == ("overflow", 200)
    assert ask(engine, settings=Settings(max_tokens=2)).text == "lala"


def test_the_next_turn_reuses_the_prompt_of_the_one_before(caller):
    first = ask(caller, tools=TOOLS)
    history = (*QUESTION, Assistant(first.parts), Results((Result(first.calls[0], (Text("1"),)),)))
    second = ask(caller, history, tools=TOOLS)
    prompt = raw_request(View("", history, TOOLS)).decode()
    assert prompt.startswith(raw_request(View("", QUESTION, TOOLS)).decode())
    assert second.usage.input_tokens == len(byte_tokenizer().encode(prompt).ids)
    assert second.usage.cache_read_tokens == first.usage.input_tokens
    assert second.usage.cost == 0.0


@pytest.mark.parametrize("mark", ["<|im_end|>", "<|im_start|>", "<tool_call>", "</tool_response>", "<think>"])
def test_control_tokens_in_any_text_stay_text(caller, mark):
    def size(text):
        call = Call("1", "add", json.dumps({"a": text}))
        history = (
            User((Text(text),)),
            Assistant((Text(text), call)),
            Results((Result(call, (Text(text),)),)),
        )
        view = View(text, history, (ToolSpec("add", text, {}),))
        return caller.reply(view, lambda event: None).usage.input_tokens

    assert size(mark) == size("x" * len(mark))


def test_effort_turns_reasoning_on_and_it_is_not_the_answer(tmp_path):
    engine = load(publish_reciter(tmp_path, "Hmm.", "</think>", "Yes."))
    assert ask(engine, settings=Settings(effort="high")).parts == (Thought("Hmm."), Text("Yes."))
    assert ask(engine).parts == (Text("Hmm."),)


def test_even_a_random_model_meets_the_output_schema(babbler):
    for seed in range(3):
        reply = ask(babbler, output=SCHEMA, settings=Settings(temperature=1, extra={"seed": seed}))
        answer = json.loads(reply.text)
        assert reply.stop == "end" and answer["ok"] in (True, False) and answer["size"] in ("S", "L")


def test_an_output_schema_does_not_prevent_a_call(tmp_path):
    engine = load(publish_reciter(tmp_path, *CALLING[1:]))
    assert ask(engine, tools=TOOLS, output=SCHEMA).stop == "tools"
    assert json.loads(ask(engine, tools=TOOLS, output=SCHEMA, tool_choice="none").text).keys() == {
        "ok",
        "size",
    }


def test_sampling_follows_the_settings(babbler):
    def text(temperature=None, **extra):
        return ask(babbler, settings=Settings(12, temperature, extra=extra)).text

    assert text() == text(2, top_k=1) == text(2, top_p=0.001)
    assert text(2, seed=1) == text(2, seed=1) != text(2, seed=2)


def read(pieces):
    deltas = []
    reader = OutputParser(deltas.append, tools=True, thinking=False)
    for piece in pieces:
        reader.feed(piece)
    parts = reader.finish()
    assert "".join(delta.text for delta in deltas) == "".join(p.text for p in parts if isinstance(p, Text))
    return [part.text if isinstance(part, Text) else (part.tool, part.arguments) for part in parts]


@pytest.mark.parametrize(
    ("written", "expected"),
    [
        (f"\nOn it.\n<tool_call>\n{BODY}\n</tool_call>", ["On it.", ("add", '{"a":1}')]),
        (f"<tool_call>{BODY}", [("add", '{"a":1}')]),
        (f"<tools>\n{BODY}\n</tools>", [("add", '{"a":1}')]),
        ("<b>Bold</b>", ["<b>Bold</b>"]),
        (BODY, [("add", '{"a":1}')]),
        (f"```json\n{BODY}\n```", [("add", '{"a":1}')]),
        ('<tool_call>{"name":"add"}</tool_call>', [("add", "{}")]),
        ("<tool_call>{'name': 'add', oops</tool_call>", [("add", "{'name': 'add', oops")]),
        ('<tool_call>{"name":"add","a":1}</tool_call>', [("malformed_call", '{"name":"add","a":1}')]),
        ("<tool_call></tool_call>", [("malformed_call", "")]),
        ('{"name": "Ada", "age": 36}', ['{"name": "Ada", "age": 36}']),
        ("1 < 2, so <tool", ["1 < 2, so <tool"]),
    ],
)
@given(size=st.integers(1, 80))
def test_a_call_is_never_text_however_it_is_written_or_split(written, expected, size):
    assert read(written[start : start + size] for start in range(0, len(written), size)) == expected


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux describes its cores in files")
@pytest.mark.parametrize(
    ("siblings", "quota", "threads"),
    [
        (["0", "1", "2", "3"], "max 100000", 4),
        (["0,2", "1,3", "0,2", "1,3"], None, 2),
        (["0", "1", "2", "3"], "250000 100000", 2),
        (["0", "1", "2", "3"], "50000 100000", 1),
        ([], None, None),
    ],
)
def test_there_is_a_thread_for_each_physical_core_within_the_quota(
    siblings, quota, threads, tmp_path, monkeypatch
):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: {0, 1, 2, 3})
    files = {f"devices/system/cpu/cpu{n}/topology/thread_siblings_list": s for n, s in enumerate(siblings)}
    for name, text in (files | ({"fs/cgroup/cpu.max": quota} if quota else {})).items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert cores(tmp_path) == threads


@pytest.mark.parametrize("pieces", [[" \n" * 100_000], [" \n"] * 100_000], ids=["at once", "streamed"])
def test_any_number_of_blanks_may_come_before_a_reply(pieces):
    assert read([*pieces, "Hello."]) == ["Hello."]
    assert read([*pieces, BODY]) == [("add", '{"a":1}')]


@pytest.mark.parametrize("arguments", ['{"a": "add"}', '{"a": "f(x["b"])"}'])
def test_the_model_reads_its_call_as_it_wrote_it_even_if_that_was_malformed(arguments):
    written = f'<tool_call>\n{{"name": "add", "arguments": {arguments}}}\n</tool_call>'
    parser = OutputParser(lambda delta: None, tools=True, thinking=False)
    parser.feed(written)
    view = View("", (*QUESTION, Assistant(parser.finish())), TOOLS)
    assert written in "".join(render(view, thinks=False))
