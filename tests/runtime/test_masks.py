"""Scrubbing changes what is recorded and shown, and never what a tool is given."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from runtime.kit import by_agent, dispatch, member, results
from support.wire import call, raw_call

from treadle import Agent, Runs, export
from treadle.core.masks import as_written, masked
from treadle.core.messages import Call, Reply
from treadle.core.secrets import Scrubber
from treadle.testing import replay

KEY = "sk-live-0123456789abcdef"
QUERY = "SELECT * FROM orders ORDER BY created_at"
WRITES = {"allow": ["write_file", "edit_file", "shell"]}


async def test_a_column_that_a_variable_names_is_no_secret(model, tmp_path, monkeypatch):
    monkeypatch.setenv("SORT_KEY", "created_at")
    model(call("write_file", path="q.sql", content=QUERY), "Written.")
    await Agent(tools=["files"], workspace=tmp_path, permissions=WRITES).run("Go")
    assert (tmp_path / "q.sql").read_text() == QUERY


@pytest.mark.parametrize("in_a_child", [False, True])
async def test_a_tool_gets_what_the_model_wrote_though_it_is_a_secret_and_the_run_waits(
    model, tmp_path, in_a_child
):
    write = call("write_file", path="created_at.sql", content=QUERY)
    wire = model(by_agent(boss=[dispatch("w"), "Done."], w=[write, "Written."]))
    agent = member("w", tools=["files"], workspace=tmp_path, secrets=["created_at"])
    agent = member("boss", agents=[agent]) if in_a_child else agent
    [request] = (await agent.run("Go")).requests
    outcome = await agent.resume(await Runs().approve(request.id))
    assert (outcome.name, (tmp_path / "created_at.sql").read_text()) == ("done", QUERY)
    assert "created_at" not in f"{await Runs().store.journals(outcome.run)} {wire.requests}"

    await export(outcome.run, file := tmp_path / "run.jsonl")
    assert '"masks": ["?", "?"]' in file.read_text()
    for source in (outcome.run, file):
        assert (await replay(source, agent)).difference is None


async def test_the_rules_see_what_the_model_wrote(model, pay, paid):
    model(call("pay", to="acme-holdings"), results)
    agent = Agent(tools=[pay], secrets=["acme-holdings"], permissions={"deny": ["pay(acme-*)"]})
    assert ("Denied" in (await agent.run("Go")).output, paid) == (True, [])


async def test_a_masked_number_can_be_approved(model):
    got = []

    def unlock(pin: int) -> None:
        got.append(pin)

    model(raw_call("unlock", '{"pin": 12345678}'), "Done.")
    agent = Agent(tools=[unlock], secrets=["12345678"], permissions={"ask": ["unlock"]})
    [request] = (await agent.run("Go")).requests
    await agent.resume(await Runs().approve(request.id))
    assert (got, "12345678" in str(request)) == ([12345678], False)


async def test_a_call_does_not_run_with_a_mask_if_its_secret_is_gone(model, pay, paid):
    model(call("pay", to="acme-holdings"), results)
    options = {"tools": [pay], "permissions": {"ask": ["pay"]}}
    [request] = (await Agent(secrets=["acme-holdings"], **options).run("Go")).requests
    outcome = await Agent(secrets=["acme-rotated"], **options).resume(await Runs().approve(request.id))
    assert ("did not run" in outcome.output, paid) == (True, [])


CONFIG = f"key = {KEY}\nretries = 1\n"
COPY = "key = [secret]\nretries = 2\n"


@pytest.mark.parametrize(
    "write",
    [
        call("write_file", path="app.ini", content=COPY),
        call("edit_file", path="app.ini", old="retries = 1\n", new=COPY),
        call("shell", command=f"cat > app.ini <<EOF\n{COPY}EOF"),
        call("save", text=COPY),
    ],
    ids=["write_file", "edit_file", "shell", "a tool of the user's"],
)
@pytest.mark.parametrize("reader", ["itself", "its child", "its parent"])
async def test_a_mask_is_not_written_back_and_an_edit_around_it_works(model, tmp_path, write, reader):
    def save(text: str) -> None:
        config.write_text(text)

    (config := tmp_path / "app.ini").write_text(CONFIG)
    read = call("read_file", path="app.ini")
    edit = [write, call("edit_file", path="app.ini", old="retries = 1", new="retries = 2"), results]
    scripts = {
        "itself": {"boss": [read, *edit]},
        "its child": {"boss": [dispatch("w"), *edit], "w": [read, results]},
        "its parent": {"boss": [read, lambda seen: dispatch("w", results(seen)), results], "w": edit},
    }
    model(by_agent(**scripts[reader]))
    options = {"tools": ["files", "shell", save], "permissions": WRITES}
    boss = member("boss", agents=[member("w", **options)], workspace=tmp_path, secrets=[KEY], **options)
    outcome = await boss.run("Go")
    assert (config.read_text(), "Edit just the parts around it" in outcome.output) == (
        CONFIG.replace("= 1", "= 2"),
        True,
    )
    assert (await replay(outcome.run, boss)).difference is None


async def test_the_same_letters_are_plain_text_where_nothing_was_masked(model, tmp_path):
    code = "print(vault[secret])"
    write = call("write_file", path="a.py", content=code)
    model(write, call("read_file", path="a.py"), call("write_file", path="b.py", content=code), "Done.")
    await Agent(tools=["files"], workspace=tmp_path, permissions=WRITES, secrets=[KEY]).run("Go")
    assert (tmp_path / "b.py").read_text() == code


async def test_a_search_shows_no_half_of_a_secret_in_a_long_line(model, tmp_path):
    lines = [
        f"{'a ' * n}{KEY} {'b ' * m}here {'c ' * m}{KEY} end"
        for n, m in zip([200] * 40, range(20, 180, 4), strict=True)
    ]
    (tmp_path / "long.txt").write_text("\n".join(lines))
    wire = model(call("search_files", pattern="here"), "Done.")
    await Agent(tools=["files"], workspace=tmp_path, secrets=[KEY]).run("Go")
    shown = wire.seen[1].results[0]
    assert ("[secret]" in shown, "sk-" in shown, "def" in shown) == (True, False, False)


SECRETS = ["created_at", "created_at_utc", 'say "when"', "[secret]2", "t]ail-end"]


@given(st.lists(st.sampled_from([*SECRETS, "[secret]", "[secre", "t]", " ", "x"])))
def test_masking_a_call_loses_nothing(pieces):
    scrub, written = Scrubber(SECRETS), Call("c1", "save", json.dumps({"text": "".join(pieces)}))
    [recorded] = masked(Reply((written,), "tools"), scrub.secrets).calls
    assert as_written(recorded, scrub.secrets) == written
    assert "created_at" not in recorded.arguments
