"""The service's examples, as their READMEs describe them, against a scripted model."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

from support.service import Process, wait_for
from support.wire import Wire, call

EXAMPLES = Path(__file__).parents[2] / "examples"


def copied(name, tmp_path):
    ignored = shutil.ignore_patterns("out", "notices.log")
    return shutil.copytree(EXAMPLES / name, tmp_path / name, ignore=ignored)


def test_the_report_is_delivered_once_it_is_signed_off(tmp_path):
    def model(seen):
        if not seen.results:
            return call("sales_by_region")
        weakest = " West is weakest." if any("weakest" in text for text in seen.said) else ""
        return f"Total: {json.loads(seen.results[0])['total']} euros.{weakest}"

    folder = copied("scheduled_report", tmp_path)
    with (
        Wire(model) as wire,
        Process("serve", "report.md", cwd=folder, env=wire.env | {"REPORT_CRON": "*/2 * * * * *"}) as service,
    ):
        first = wait_for(lambda: service.http.get("/api/inbox").json())[0]
        notices = folder / "notices.log"
        wait_for(lambda: notices.exists() and f"treadle review {first['id']} approve" in notices.read_text())
        service.http.post(
            f"/api/inbox/{first['id']}", json={"decision": "retry", "text": "Name the weakest."}
        )
        [second] = wait_for(
            lambda: [r for r in service.http.get("/api/inbox").json() if r["run"] == first["run"]]
        )
        assert not (folder / "out").exists()
        service.http.post(f"/api/inbox/{second['id']}", json={"decision": "approve"})
        [report] = wait_for(lambda: list(folder.glob("out/*.md")))
    assert report.read_text() == "Total: 630 euros. West is weakest."


def test_the_repository_changes_only_after_approval(tmp_path):
    def model(seen):
        if not seen.results:
            return call("read_file", path="hello.txt")
        if len(seen.results) == 1 and "Helo, world" in seen.results[0]:
            return call(
                "commit_file", issue=7, path="hello.txt", content="Hello, world\n", message="Fix a typo"
            )
        return seen.results[-1]

    def git(*arguments):
        return subprocess.run(
            ["git", *arguments], cwd=repository, check=True, capture_output=True, text=True
        ).stdout

    folder, repository = copied("git_webhook", tmp_path), tmp_path / "greeting"
    repository.mkdir()
    (repository / "hello.txt").write_text("Helo, world\n")
    for command in (
        "init",
        "config user.name A",
        "config user.email a@example.org",
        "add .",
        "commit -m Hello",
    ):
        git(*command.split())
    env = {"REPOSITORY": str(repository), "HOOK_SECRET": "a-secret-of-your-own"}
    with Wire(model) as wire, Process("serve", "fixer.md", cwd=folder, env=wire.env | env) as service:
        send = [sys.executable, "send.py", "Typo", "It says Helo.", service.url.rpartition(":")[2]]
        run = json.loads(subprocess.check_output(send, cwd=folder, env=os.environ | env))["run"]
        [request] = service.until(run, "waiting")["requests"]
        assert (request["tool"], git("branch", "--list", "fix/*")) == ("commit_file", "")
        service.http.post(f"/api/inbox/{request['id']}", json={"decision": "approve"})
        wait_for((folder / "out" / f"{run}.md").exists)
    assert (folder / "out" / f"{run}.md").read_text() == "Committed to the branch fix/issue-7."
    assert (git("show", "fix/issue-7:hello.txt"), git("status", "--porcelain")) == ("Hello, world\n", "")
