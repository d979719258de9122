"""Replies as servers really send them, and as they never should."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import wire_formats
from support.wire import KEY, MODELS, call, calls, raw
from support.wire_formats import event
from support.wire_requests import Seen
from support.wire_views import answered, ask, question

from treadle.core.errors import ModelError
from treadle.core.messages import Opaque, Settings, Thought
from treadle.models.http import sse
from treadle.models.profiles import Profile
from treadle.models.wires import anthropic, chat, gemini, responses
from treadle.models.wires.wire import Target

WIRES = {"chat": chat, "anthropic": anthropic, "responses": responses, "gemini": gemini}
CHAT = MODELS["chat"]
ANSWER = calls(call("add", a=1, b="é"), call("add"), text="Grüße 🎉\u2028", thought="Hmm.", usage=(9, 5))


def events_of(name):
    return wire_formats.stream(Seen(name, "", {}, b"", {"stream_options": {"include_usage": True}}), ANSWER)


def parse(name, chunks):
    """Without a socket, which would join small chunks again."""
    events, reader = (
        sse.EventStream(),
        WIRES[name].WIRE.reader(Target(name, "test", Profile()), lambda _: None),
    )
    for data in [data for chunk in chunks for data in events.feed(chunk)] + events.close():
        reader.feed(data)
    return reader.reply()


def chunk(finish=None, **delta):
    return event({"choices": [{"delta": delta, "finish_reason": finish}]})


def piece(index=None, id=None, name=None, arguments=None):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


@pytest.mark.parametrize("name", WIRES)
@settings(max_examples=20)
@given(
    size=st.integers(1, 300),
    newline=st.sampled_from([b"\n", b"\r\n", b"\r"]),
    start=st.sampled_from([b"", b"\xef\xbb\xbf", b"\n\n", b": keep-alive\n\n", b"id: 1\nretry: 5\n"]),
    colon=st.sampled_from([b"data: ", b"data:"]),
    closed=st.booleans(),
)
def test_a_stream_reads_the_same_however_it_is_split_and_framed(name, size, newline, start, colon, closed):
    plain = b"".join(events_of(name))
    body = start + plain.replace(b"data: ", colon).replace(b'", "', b'",\ndata: "')
    body = (body if closed else body.rstrip()).replace(b"\n", newline)
    expected = parse(name, [plain])
    assert (expected.text, len(expected.calls)) == (ANSWER.text, 2)
    for step in (1, size):
        assert parse(name, [body[at : at + step] for at in range(0, len(body), step)]) == expected


def spots(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [spot for key in keys for spot in [(value, key), *spots(value[key])]]


ODD = [None, True, -1, 1e300, 10**30, "", "error", "\ud83d", [], [None], [{}], {}, {"type": []}]


@pytest.mark.parametrize("name", WIRES)
def test_any_field_of_any_type_gives_a_reply_or_a_model_error(name):
    events, outcomes = events_of(name), set()
    for at, sent in enumerate(events):
        value = json.loads(sent.partition(b"data: ")[2].replace(b"[DONE]", b"{}"))
        for holder, key in spots(value):
            kept = holder[key]
            for holder[key] in ODD:
                damaged = b"data: %s\n\n" % json.dumps(value).encode()
                try:
                    outcomes.add(parse(name, [*events[:at], damaged, *events[at + 1 :]]).stop)
                except ModelError as error:
                    outcomes.add(error.fault)
            holder[key] = kept
    assert {"tools", "unavailable"} <= outcomes


@pytest.mark.parametrize("name", WIRES)
@given(at=st.integers(0, 3000), lost=st.integers(0, 400), noise=st.binary(max_size=6) | st.just(b"[" * 9999))
def test_damaged_bytes_give_a_reply_or_a_model_error(name, at, lost, noise):
    body = b"".join(events_of(name))
    at %= len(body)
    try:
        reply = parse(name, [body[:at], noise, body[at + lost :]])
    except ModelError as error:
        assert str(error).encode()
    else:
        assert reply.raw_stop.encode()


ONE, TWO = '{"a": 1}', '{"a": 2}'
BOTH = [("f", ONE), ("g", TWO)]
TWICE = [("f", ONE), ("f", TWO)]
QUIRKS = {
    "no index": ([piece(None, "x", "f", '{"a"'), piece(arguments=": 1}"), piece(None, "y", "g", TWO)], BOTH),
    "no index, interleaved by id": (
        [
            piece(None, "x", "f"),
            piece(None, "y", "g"),
            piece(None, "x", None, ONE),
            piece(None, "y", None, TWO),
        ],
        BOTH,
    ),
    "index on the first delta only": ([piece(0, "x", "f"), piece(arguments=ONE)], [("f", ONE)]),
    "index on later deltas only": ([piece(None, "x", "f"), piece(0, arguments=ONE)], [("f", ONE)]),
    "interleaved": (
        [piece(0, "x", "f"), piece(1, "y", "g"), piece(1, arguments=TWO), piece(0, arguments=ONE)],
        BOTH,
    ),
    "index from one": ([piece(1, "x", "f", ONE), piece(3, "y", "g", TWO)], BOTH),
    "one index for all": ([piece(0, "x", "f", ONE), piece(0, "y", "f", TWO)], TWICE),
    "one index and no ids": ([piece(0, "", "f", ONE), piece(0, "", "f", TWO)], TWICE),
    "neither index nor id": ([piece(name="f", arguments=ONE), piece(name="g", arguments=TWO)], BOTH),
    "one id for all": ([piece(0, "x", "f", ONE), piece(1, "x", "f", TWO)], TWICE),
    "one id and one index": ([piece(0, "x", "f", ONE), piece(0, "x", "g", TWO)], BOTH),
    "a new id on every delta": ([piece(0, "x", "f", '{"a"'), piece(0, "y", None, ": 1}")], [("f", ONE)]),
    "a name on every delta": (
        [piece(0, "x", "f", '{"a":'), piece(0, "x", "f", "{}"), piece(0, "x", "f", "}"), piece(0, None, "f")],
        [("f", '{"a":{}}')],
    ),
    "a name in pieces": ([piece(0, "x", "get_"), piece(0, None, "time")], [("get_time", "{}")]),
    "a late name": ([piece(0, "x"), piece(0, None, "f", ONE)], [("f", ONE)]),
    "the whole call repeated": ([piece(0, "x", "f", ONE), piece(0, "x", "f", ONE)], [("f", ONE)]),
    "a placeholder first": ([piece(0, "x", "f", "{}"), piece(0, arguments=ONE)], [("f", ONE)]),
    "a placeholder, with the name again": ([piece(0, "x", "f", "{}"), piece(0, "x", "f", ONE)], [("f", ONE)]),
    "an object": ([piece(0, "x", "f", {"a": 1})], [("f", '{"a":1}')]),
    "blank or null": ([piece(0, "x", "f", " "), piece(1, "y", "g", None)], [("f", "{}"), ("g", "{}")]),
    "null as text": ([piece(0, "x", "f", "null")], [("f", "{}")]),
    "all so far, each time": ([piece(0, "x", "f", ONE[:end]) for end in (1, 4, 8, 8)], [("f", ONE)]),
    "pieces that only look so": (
        [piece(0, "x", "f", '{"a":'), piece(0, arguments='{"a":1}}')],
        [("f", '{"a":{"a":1}}')],
    ),
    "an empty delta": ([piece(0, "x", "f", ONE), piece(1, "", "", "")], [("f", ONE)]),
}


@pytest.mark.parametrize(("pieces", "expected"), QUIRKS.values(), ids=QUIRKS)
async def test_calls_are_put_together(wire, pieces, expected):
    wire.add(raw(*(chunk(tool_calls=[each]) for each in pieces), chunk("stop")))
    reply = await ask(CHAT)
    assert [(each.tool, each.arguments) for each in reply.calls] == expected
    assert reply.stop == "tools"


@pytest.mark.parametrize(
    "chunks",
    [
        [chunk(reasoning="Hmm."), chunk(content="55")],
        [chunk(reasoning="Hmm.", reasoning_content="Hmm."), chunk(content="55")],
        [chunk(content=[{"thinking": [{"text": "Hmm."}]}, {"text": "55"}])],
        [chunk(content="\n<think>Hmm.</think>\n\n55")],
        [chunk(content=letter) for letter in "<think>Hmm.</think>\n55"],
    ],
)
async def test_reasoning_is_never_the_answer(wire, chunks):
    wire.add(raw(*chunks, chunk("stop")))
    reply = await ask(CHAT)
    assert (reply.parts[0], reply.text) == (Thought("Hmm."), "55")


@pytest.mark.parametrize("text", ["<", "<thin>", " a <think>b</think>", "\n"])
async def test_text_that_only_looks_like_reasoning_is_kept(wire, text):
    wire.add(raw(*(chunk(content=letter) for letter in text), chunk("stop")))
    assert (await ask(CHAT)).text == text


async def test_a_gateways_signatures_go_back_to_it_alone(wire):
    detail, extra = {"type": "reasoning.text", "index": 0}, {"google": {"thought_signature": "s"}}
    details = [
        chunk(reasoning_details=[detail | more])
        for more in ({"text": "a"}, {"text": "b"}, {"signature": "s"})
    ]
    wire.add(
        raw(*details, chunk("stop", tool_calls=[piece(0, "x", "add") | {"extra_content": extra}])), "1", "2"
    )
    view = answered(question(), await ask("openrouter:a/b"), "ok")
    await ask("openrouter:a/b", view)
    await ask(CHAT, view)
    own, other = (request["messages"][2] for request in wire.requests[1:])
    assert own["reasoning_details"] == [detail | {"text": "ab", "signature": "s"}]
    assert own["tool_calls"][0]["extra_content"] == extra
    assert "signature" not in json.dumps(other)


WHOLE = {"content": "55", "reasoning": "Hmm.", "tool_calls": [piece(name="f", arguments=ONE)]}


@pytest.mark.parametrize(
    "choices",
    [
        [{"delta": {"role": "assistant", "content": ""}, "message": WHOLE}],
        [{"delta": WHOLE}, {"message": WHOLE}],
        [
            {"delta": {"content": "5"}, "message": {"content": "5"}},
            {"delta": {"content": "5"}, "message": WHOLE},
        ],
        [{"message": {"content": "5"}}, {"message": WHOLE | {"content": "5"}}],
    ],
    ids=["beside an empty delta", "after the deltas", "beside each delta", "in place of deltas"],
)
def test_a_message_in_a_stream_counts_once(choices):
    reply = parse("chat", [*(event({"choices": [each]}) for each in choices), chunk("stop")])
    assert (reply.parts[0], reply.text, [c.arguments for c in reply.calls]) == (Thought("Hmm."), "55", [ONE])


@pytest.mark.parametrize("idle", [b"data: null\n\n", b"event: ping\ndata: 2026-03-14 09:30\n\n"])
@pytest.mark.parametrize("name", WIRES)
async def test_a_sign_of_life_is_skipped(wire, once, name, idle):
    wire.add(raw(*(idle + each for each in events_of(name))))
    assert (await ask(MODELS[name])).text == ANSWER.text


@pytest.mark.parametrize(("count", "counted"), [(b"-1", 0), (b"1e300", 0), (b"9.4", 9), (b'"9"', 9)])
@pytest.mark.parametrize("name", WIRES)
def test_an_odd_count_of_tokens_does_not_lose_the_reply(name, count, counted):
    reply = parse(
        name, [re.sub(rb'(tokens|Count)": ?9\b', rb'\1": ' + count, each) for each in events_of(name)]
    )
    assert (reply.text, reply.usage.input_tokens, reply.usage.output_tokens) == (ANSWER.text, counted, 5)


def completed(*items, **fields):
    return {"status": "completed", "output": list(items), **fields}


def ended(response):
    return event({"type": f"response.{response['status']}", "response": response})


BEGUN = {"type": "response.output_item.added", "item": {"type": "function_call", "name": "f"}}
REFUSAL = {"type": "message", "content": [{"type": "refusal", "refusal": "No."}]}


@pytest.mark.parametrize(
    ("name", "chunks", "stop"),
    [
        ("chat", [chunk(refusal="No."), chunk("stop")], "refused"),
        ("chat", [chunk("length", content="x"), chunk("stop")], "truncated"),
        ("chat", [event({"choices": [], "prompt_filter_results": []}), chunk(""), chunk("eos")], "end"),
        ("chat", [chunk("function_call", function_call={"name": "f", "arguments": "{}"})], "tools"),
        ("chat", [chunk("end_turn", content="x")], "end"),
        ("chat", [chunk("MAX_TOKENS", content="x"), chunk("STOP")], "truncated"),
        ("anthropic", [b'{"content": [], "stop_reason": "refusal"}'], "refused"),
        ("responses", [ended(completed(REFUSAL))], "refused"),
        ("responses", [ended(completed(status="failed", error={"code": "bio_policy"}))], "refused"),
        ("responses", [ended(completed({"type": "function_call", "status": "incomplete"}))], "truncated"),
        ("responses", [ended(completed(status="incomplete"))], "unknown"),
        ("gemini", [event({"promptFeedback": {"blockReason": "OTHER"}})], "refused"),
    ],
)
async def test_rarer_endings_are_told_apart(wire, name, chunks, stop):
    wire.add(raw(*chunks))
    assert (await ask(MODELS[name])).stop == stop


@pytest.mark.parametrize(
    ("name", "body", "fault"),
    [
        ("chat", chunk("error", content="x"), "unavailable"),
        ("chat", chunk(content="x") + event("[DONE]"), "unavailable"),
        ("chat", b'error: {"code": 400, "message": "exceeds the available context size"}\n\n', "overflow"),
        ("chat", b'{"object": "error", "message": "No such field", "code": 400}', "rejected"),
        ("chat", b'{"error": {"code": 402, "message": "Out of credit"}}', "quota"),
        ("chat", b"", "unavailable"),
        ("responses", ended(completed(status="failed", error={"code": "server_error"})), "unavailable"),
        ("responses", event(BEGUN) + ended(completed()), "unavailable"),
        ("responses", event({"type": "error", "code": "context_length_exceeded"}), "overflow"),
        ("responses", b'{"status": "error", "error": {"code": "invalid_api_key"}}', "auth"),
        ("gemini", event({"error": {"code": 503, "message": "Busy"}}), "unavailable"),
    ],
)
async def test_a_failure_behind_a_200_is_a_failure(wire, once, name, body, fault):
    wire.add(raw(body))
    with pytest.raises(ModelError) as caught:
        await ask(MODELS[name])
    assert caught.value.fault == fault


@pytest.mark.parametrize(("status", "cut"), [(200, 200), (401, 600)])
@pytest.mark.parametrize(("room", "shown"), [(len(KEY) - 2, "[secret] and so on an…"), (4, "[se…")])
async def test_a_quoted_key_is_scrubbed_where_the_quote_is_cut(wire, once, status, cut, room, shown):
    wire.add(raw(f"{'.' * (cut - room)}{KEY}{' and so on' * 9}".encode(), status=status))
    with pytest.raises(ModelError, match=re.escape(shown)) as caught:
        await ask(CHAT)
    assert KEY[:3] not in str(caught.value)


async def test_a_key_is_scrubbed_from_an_event_that_cannot_be_read(wire, once):
    wire.add(raw(f"data: ?{' ' * 790}{KEY}\n\n".encode()))
    with pytest.raises(ModelError, match=r"could not be read.*\[secret\]"):
        await ask(CHAT)


@pytest.mark.parametrize(("written", "stop"), [(19, "tools"), (20, "truncated")])
async def test_a_completed_response_that_used_the_whole_limit_was_cut(wire, written, stop):
    wire.add(call("add").but(usage=(100, written)))
    assert (await ask(MODELS["responses"], question(settings=Settings(max_tokens=20)))).stop == stop


PLAIN = {
    "chat": {
        "choices": [
            {"message": {"content": "55", "tool_calls": [piece(name="f")] * 2}, "finish_reason": "stop"}
        ]
    },
    "anthropic": {
        "type": "message",
        "content": [{"type": "text", "text": "55"}, *[{"type": "tool_use", "name": "f", "input": {}}] * 2],
        "stop_reason": "tool_use",
    },
    "responses": completed(
        {"type": "message", "content": [{"text": "55"}]}, *[{"type": "function_call", "name": "f"}] * 2
    ),
    "gemini": [
        {"candidates": [{"content": {"parts": [{"text": "55"}, *[{"functionCall": {"name": "f"}}] * 2]}}]},
        {"candidates": [{"finishReason": "STOP"}]},
    ],
}


@pytest.mark.parametrize("name", PLAIN)
async def test_a_server_that_does_not_stream_is_understood(wire, name):
    wire.add(raw(json.dumps(PLAIN[name], indent=1).encode(), headers={"content-type": "application/json"}))
    reply = await ask(MODELS[name], live=(live := []))
    assert (reply.text, [(c.tool, c.arguments) for c in reply.calls]) == ("55", [("f", "{}")] * 2)
    assert [delta.text for delta in live] == ["55"]


async def test_redacted_thinking_goes_back_in_its_place(wire):
    blocks = [
        {"type": "redacted_thinking", "data": "abc"},
        {"type": "tool_use", "id": "x", "name": "f", "input": {}},
    ]
    wire.add(raw(json.dumps(PLAIN["anthropic"] | {"content": blocks}).encode()), "55")
    reply = await ask(MODELS["anthropic"])
    assert isinstance(reply.parts[0], Opaque)
    await ask(MODELS["anthropic"], answered(question(), reply, "ok"))
    assert wire.requests[1]["messages"][1]["content"] == blocks


@pytest.mark.parametrize("status", [200, 502])
async def test_a_web_page_is_named_by_its_title(wire, once, status):
    wire.add(raw(b"<html><title>Sign in</title><script>junk()</script></html>", status=status))
    with pytest.raises(ModelError, match="Sign in") as caught:
        await ask(CHAT)
    assert "junk" not in str(caught.value)


async def test_a_long_line_is_read_and_an_endless_one_refused(wire):
    wire.add(raw(chunk("stop", content="x" * 2**21)), raw(b"data: ", *[b"x" * 2**20] * 40))
    assert len((await ask(CHAT)).text) == 2**21
    with pytest.raises(ModelError, match="too large"):
        await ask(CHAT)


async def test_a_server_that_stays_open_after_the_end_is_not_waited_for(wire):
    wire.add(raw(chunk("stop", content="55"), event("[DONE]"), cut="hang"))
    assert (await ask(CHAT)).text == "55"


@given(
    st.lists(st.sampled_from([b"data: ", b"data:", b"x", b" ", b"\n", b"\n\n", b"\r", b"event: error", b":"]))
)
def test_a_packet_gives_the_events_that_its_bytes_give_one_by_one(pieces):
    data, whole, single = b"data: " + b"".join(pieces) + b"\n\n", sse.EventStream(), sse.EventStream()
    one_by_one = [event for byte in data for event in single.feed(bytes([byte]))]
    assert whole.feed(data) + whole.close() == one_by_one + single.close()
