"""Files that go with an answer."""

import os
from pathlib import Path

import pytest
from runtime.kit import by_agent, dispatch, member
from support.command import treadle
from support.wire import call, calls

from treadle import Agent, Blocked, ConfigError, Context, Mask, Runs, fork
from treadle import events as e
from treadle.core.attachments import MOST_BYTES, MOST_FILES
from treadle.server.protocols.forms import message_of
from treadle.testing import replay


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def make(context: Context, name: str, text: str = "1,2", fail: bool = False) -> str:
    """Make a file, and attach it."""
    (path := context.workspace / name).parent.mkdir(exist_ok=True)
    path.write_text(text)
    context.attach(name)
    path.unlink()
    if fail:
        raise ValueError("It went wrong.")
    return "Attached."


def attach(context: Context, path: str) -> str:
    """Attach a file."""
    context.attach(path)
    return "Attached."


async def test_a_file_is_kept_as_it_was_attached_and_goes_with_one_answer(model):
    made = [
        call("make", name="a/r.csv"),
        call("make", name="b/R.csv"),
        call("make", name="no.csv", fail=True),
    ]
    model(*made, "Draft.", call("make", name="a/r.csv", text="3,4"), "Final.", "More.", "Forked.")
    agent, runs = Agent(tools=[make], review={"matches": "Draft|Final"}), Runs()
    waiting = await agent.run("Go")
    run = waiting.run
    assert await runs.attachments(run) == {"r.csv": b"1,2", "R-2.csv": b"1,2"}
    assert "Attached: r.csv (3 bytes)\nAttached: R-2.csv (3 bytes)" in message_of(waiting.requests[0])
    waiting = await agent.resume(await runs.review(waiting.requests[0].id, "retry"))
    done = await agent.resume(await runs.approve(waiting.requests[0].id))
    assert done.attachments == waiting.requests[0].attachments
    assert await runs.attachments(run) == {"r.csv": b"3,4", "R-2.csv": b"1,2"}
    stored = [each.data for each in await runs.events(run) if isinstance(each, e.Attached)]
    assert stored == [b"1,2", b"", b"3,4"]
    assert (await replay(run, agent)).difference is None
    assert (await agent.send(run, "More?")).attachments == ()
    assert await runs.attachments((await fork(run, 2, agent=agent)).run) == {"r.csv": b"1,2"}


async def test_globs_are_read_at_each_answer_and_leave_out_what_the_agent_may_not_read(model, tmp_path):
    model("One.", "Two.")
    for name in ("a.csv", "private.csv", "../outside.csv"):
        Path(name).write_text(name)
    Path("link.csv").symlink_to(tmp_path / "outside.csv")
    os.mkfifo("pipe.csv")
    agent = Agent(tools=[{"files": {"hide": ["private.*"]}}], attach=["**/*.csv"])
    run = (await agent.run("Go")).run
    assert await Runs().attachments(run) == {"a.csv": b"a.csv"}
    Path("a.csv").rename("b.csv")
    await agent.send(run, "Again.")
    assert await Runs().attachments(run) == {"b.csv": b"a.csv"}
    assert (await replay(run, agent)).difference is None


async def test_what_cannot_be_attached_is_an_error_for_the_model(model, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", key := "sk-made-up-0123456789abcdef")
    Path("../outside.txt").write_text("x")
    Path("config.txt").write_text(f"key={key}")
    Path("dump.bin").write_bytes(b"\xff\0" + key.encode())
    with Path("huge.bin").open("wb") as file:
        file.truncate(MOST_BYTES + 1)
    paths = ["../outside.txt", "missing.txt", "huge.bin", "dump.bin", "config.txt"]
    wire = model(calls(*(call("attach", path=each) for each in paths)), "Done.")
    done = await Agent(tools=[attach]).run("Go")
    for result, why in zip(
        wire.seen[-1].results, ["outside", "missing.txt", "15,000,000", "secret", "Attached"], strict=True
    ):
        assert why in result
    assert await Runs().attachments(done.run) == {"config.txt": b"key=[secret]"}


async def test_middleware_masks_or_blocks_a_text_file_before_it_is_journalled(model):
    class NoDrafts:
        def on_result(self, tool, text, context):
            if (tool, text) == ("attach", "draft"):
                raise Blocked("No drafts.")
            return text

    card = "4111 1111 1111 1111"
    Path("glob.csv").write_text(f"ann,{card}")
    Path("glob.bin").write_bytes(binary := b"\xff\0" + card.encode())
    wire = model(call("make", name="no.txt", text="draft"), call("make", name="tool.csv", text=card), "Done.")
    done = await Agent(tools=[make], attach="glob.*", middleware=[Mask(), NoDrafts()]).run("Go")
    files = {"tool.csv": b"[card]", "glob.bin": binary, "glob.csv": b"ann,[card]"}
    assert await Runs().attachments(done.run) == files
    stored = [each.data for each in await Runs().events(done.run) if isinstance(each, e.Attached)]
    assert stored == [*files.values()]
    assert "no.txt: Blocked by NoDrafts: No drafts." in wire.seen[-1].results[0]


@pytest.mark.parametrize("codec", ["cp1252", "utf-16", "utf-8-sig"])
async def test_a_text_file_is_masked_in_its_own_encoding(model, codec):
    model("Done.")
    text = "name,card,key\r\nJosé Müller,{},{}\r\n"
    Path("a.csv").write_bytes(text.format("4111 1111 1111 1111", "hunter2-hunter2").encode(codec))
    done = await Agent(attach="a.csv", middleware=[Mask()], secrets=["hunter2-hunter2"]).run("Go")
    assert await Runs().attachments(done.run) == {"a.csv": text.format("[card]", "[secret]").encode(codec)}


async def test_middleware_can_refuse_a_file_that_is_not_text_and_a_mask_warns_of_one(model, caplog):
    class OnlyText:
        def on_result(self, tool, text, context):
            raise Blocked(text)

    model(lambda seen: "Done.")
    Path("a.pdf").write_bytes(b"%PDF-1.4\n1 0 obj")
    refused = await Agent(attach="a.pdf", middleware=[OnlyText()]).run("Go")
    assert "Blocked by OnlyText: [a.pdf is not text. It has 16 bytes.]" in refused.detail
    assert (await Agent(attach="a.pdf", middleware=[Mask()]).run("Go")).attachments
    assert "a.pdf is not text, so middleware could not look inside it" in caplog.text


async def test_an_answer_with_too_many_files_is_not_done(model):
    wire = model(lambda seen: "Done.")
    for number in range(MOST_FILES + 1):
        Path(f"{number}.csv").touch()
    outcome = await Agent(attach=["*.csv"]).run("Go")
    assert (outcome.reason, "at most 20" in wire.seen[-1].said[-1]) == ("check_failed", True)


async def test_the_files_of_a_sub_agent_go_with_its_parents_answer(model):
    model(by_agent(lead=[dispatch("analyst"), "Here."], analyst=[call("make", name="r.csv"), "Made."]))
    lead = member("lead", agents=[member("analyst", tools=[make])])
    done = await lead.run("Go")
    assert await Runs().attachments(done.run) == {"r.csv": b"1,2"}
    assert (await replay(done.run, lead)).difference is None


def test_the_command_saves_files_under_safe_names_and_replaces_none(model):
    model(call("make", name=".a\u202e:b.csv"), "Done.")
    run = Agent(tools=[make]).run_sync("Go").run
    assert treadle("export", run, "-o", "run.jsonl").exit_code == 0
    assert "a__b.csv (3 bytes)" in treadle("attachments", "run.jsonl", "-o", "saved").output
    assert Path("saved/a__b.csv").read_text() == "1,2"
    Path("saved/a__b.csv").write_text("mine")
    assert "exists, so nothing was saved" in treadle("attachments", run, "-o", "saved").output


@pytest.mark.parametrize("glob", ["/etc/*", "../*", "~/a", "", 1])
def test_a_glob_stays_inside_the_workspace(glob):
    with pytest.raises(ConfigError, match="inside the workspace"):
        Agent(attach=[glob])
