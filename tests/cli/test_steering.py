"""Steering a service from the command line, and how runs that wait are shown there."""

import json
from pathlib import Path

import pytest
from support.command import treadle
from support.service import Process, wait_for
from support.wire import Wire, call, error


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TREADLE_RETRIES", "0")
    Path("agents").mkdir()
    Path("agents/job.md").write_text(
        "---\ntriggers: [{cron: '0 3 1 1 *', prompt: Sum up.}]\ntools: [wait]\n---\n"
    )


def test_a_service_is_paused_triggered_resumed_and_reloaded(use_wire, tmp_path):
    wire = use_wire(Wire([error(400), "Fine.", *[error(503)] * 50]))
    assert "No service" in treadle("trigger", "job").stderr
    with Process("serve", "agents", cwd=tmp_path, env=wire.env) as service:
        slip = treadle("pause", "jbo")
        assert (slip.exit_code, "'job'" in slip.stderr) == (2, True)
        assert treadle("pause", "job").exit_code == 0
        run = treadle("trigger", "job").stdout.strip()
        assert "paused" in treadle("runs").stdout
        assert "treadle unpause job" in treadle("show", run).stdout
        assert "Unpaused" in treadle("unpause", "--all").stderr
        service.until(run, "failed")
        assert json.loads(treadle("resume", "--failed", "--since", "2999-01-01", "--json").stdout) == []
        assert treadle("resume", "--failed", "--since", "2h").exit_code == 0
        service.until(run, "done")

        Path("agents/new.md").write_text("Hello.")
        Path("agents/job.md").write_text("---\nmodle: x\n---\n")
        reloaded = treadle("reload", "--json")
        assert (reloaded.exit_code, json.loads(reloaded.stdout)["added"]) == (1, ["new"])
        assert "modle" in reloaded.stderr
        assert treadle("trigger", "new").exit_code == 2

        deferred = service.start("new")
        wait_for(lambda: "deferred, until" in treadle("runs").stdout)
        shown = wait_for(lambda: "It tries again by" in (text := treadle("show", deferred).stdout) and text)
        assert "to be back" in shown
        assert "no driver" not in shown
        assert "resumed" not in shown.partition("to be back")[0]
        wait_for(lambda: treadle("show", deferred, "--full").stdout.count("to be back") > 2)
        shown = treadle("show", deferred).stdout
        assert (shown.count("to be back"), shown.count("more such tries")) == (2, 1)
        wait_for(lambda: 'treadle_deferred_runs{agent="new"} 1.0' in service.http.get("/metrics").text)
    shown = treadle("show", deferred).stdout
    assert "Nothing will wake it" in shown and "It tries again by" not in shown


def test_a_service_that_has_no_key_or_has_stopped_says_what_follows(use_wire, tmp_path):
    wire = use_wire(Wire(["Fine."]))
    job = Path("agents/job.md")
    job.write_text(job.read_text().replace("tools: [wait]", "deliver: [{file: out.txt}]"))
    keyless = {"TREADLE_MODEL": "anthropic:any", "ANTHROPIC_API_KEY": "", "ANTHROPIC_AUTH_TOKEN": ""}
    with Process("serve", "agents", cwd=tmp_path, env=wire.env | keyless) as service:
        assert service.banner.startswith("Serving job (1 cannot run: see the log).")
        run = treadle("trigger", "job").stdout.strip()
        service.until(run, "failed")
    assert "Start one with `treadle serve`" in treadle("trigger", "job").stderr
    assert "start one that has agent job" in treadle("resume", run).stderr
    resumed = treadle("resume", run, "-a", str(job))
    assert (resumed.stdout, "will deliver this when it starts" in resumed.stderr) == ("Fine.\n", True)


def test_with_no_service_the_failed_runs_are_driven_here(use_wire):
    use_wire(Wire([error(400), error(400), "Fine.", error(400)]))
    for _ in range(2):
        treadle("run", "Go.")
    resumed = treadle("resume", "--failed", "--json")
    assert (resumed.exit_code, [each["outcome"] for each in json.loads(resumed.stdout)]) == (
        1,
        ["done", "failed"],
    )


@pytest.mark.parametrize(
    "words",
    ["resume", "resume abcd --failed", "resume abcd --since 2h", "pause", "unpause job --all", "reload"],
)
def test_a_command_that_names_nothing_or_too_much_is_refused(words):
    assert treadle(*words.split()).exit_code == 2


@pytest.mark.parametrize(
    ("wait", "said"),
    [
        (call("sleep", duration="2d"), "It is sleeping until 20"),
        (call("wait_for_event", name="built", timeout="2d"), "It is waiting for the event built, until 20"),
    ],
)
def test_a_wait_is_shown_with_its_time(use_wire, wait, said):
    use_wire(Wire([wait, wait]))
    ran, chatted = (
        treadle("run", "-a", "agents/job.md", "Go."),
        treadle("chat", "-a", "agents/job.md", input="Go.\n"),
    )
    run = json.loads(treadle("runs", "--json").stdout)[0]["run"]
    for text in (ran.stderr, chatted.stderr, treadle("show", run).stdout):
        assert said in text
        assert "person" not in text
    assert (ran.exit_code, chatted.exit_code) == (3, 3)
    assert ", until 20" in treadle("runs").stdout
