"""Services for tests and benchmarks: as processes, and with a receiver for what they send."""

import base64
import hashlib
import hmac
import json
import os
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import httpx2

from support import loopback

TOKEN = "owner-token-for-tests"
OWNER = {"authorization": f"Bearer {TOKEN}"}
KEY = b"a key for signing in tests"
SECRET = "whsec_" + base64.b64encode(KEY).decode()
TREADLE = [sys.executable, "-c", "from treadle.cli import main; main(prog_name='treadle')"]
PATIENCE = 90


def signature(id, stamp, body, key=KEY):
    """Written from the Standard Webhooks specification, not with the library that the product uses."""
    signed = f"{id}.{stamp}.".encode() + body
    return "v1," + base64.b64encode(hmac.new(key, signed, hashlib.sha256).digest()).decode()


def standard(body, id="msg_1", age=0, key=KEY):
    stamp = str(int(time.time() - age))
    signed = signature(id, stamp, body, key)
    return {"webhook-id": id, "webhook-timestamp": stamp, "webhook-signature": signed}


def github(body, id="d-1", event="issues"):
    digest = hmac.new(SECRET.encode(), body, hashlib.sha256).hexdigest()
    return {"X-Hub-Signature-256": f"sha256={digest}", "X-GitHub-Delivery": id, "X-GitHub-Event": event}


def slack(body, age=0):
    stamp = str(int(time.time() - age))
    digest = hmac.new(SECRET.encode(), f"v0:{stamp}:".encode() + body, hashlib.sha256).hexdigest()
    return {"X-Slack-Request-Timestamp": stamp, "X-Slack-Signature": f"v0={digest}"}


def wait_for(condition, what="the condition", patience=PATIENCE):
    deadline = time.monotonic() + patience
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Gave up waiting for {what}."
        time.sleep(0.05)
    return found


def cpu_of(pid):
    """Seconds so far."""
    ticks = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return sum(map(int, ticks)) / os.sysconf("SC_CLK_TCK")


class Process:
    """`treadle serve` or `treadle worker`, on a free port."""

    def __init__(self, command, *arguments, cwd, env, program=TREADLE):
        self._log = Path(cwd) / f"{command}-{os.urandom(4).hex()}.log"
        with self._log.open("w") as log:
            self.popen = subprocess.Popen(
                [*program, command, *map(str, arguments), "--port", "0"],
                cwd=cwd,
                env=os.environ | {"TREADLE_TOKEN": TOKEN} | env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
            )
        self.pid, self.http = self.popen.pid, None

    def __enter__(self):
        try:
            self.banner = self.popen.stdout.readline()
            assert self.banner, self.log
        except BaseException:
            self.__exit__()
            raise
        self.url = re.search(r"http://127\.0\.0\.1:\d+", self.banner)[0]
        self.http = httpx2.Client(base_url=self.url, headers=OWNER, timeout=PATIENCE, trust_env=False)
        return self

    def __exit__(self, *_):
        self.kill()
        self.popen.stdout.close()
        if self.http:
            self.http.close()

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    @property
    def log(self):
        return self._log.read_text()

    def logged(self, event):
        entries = [json.loads(line) for line in self.log.split("\n")[:-1] if line.startswith("{")]
        return [entry for entry in entries if entry["event"] == event]

    def megabytes(self, field="VmRSS"):
        """From Linux's /proc, as is `cpu`."""
        return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{self.pid}/status").read_text())[1]) / 1024

    def cpu(self):
        return cpu_of(self.pid)

    def start(self, agent, prompt="Go."):
        response = self.http.post("/api/runs", json={"agent": agent, "prompt": prompt})
        assert response.status_code == 202, response.text
        return response.json()["run"]

    def until(self, run, outcome):
        def reached():
            found = self.http.get(f"/api/runs/{run}").json()
            return found if found["outcome"] == outcome else None

        return wait_for(reached, f"run {run} to be {outcome}")


@contextmanager
def receiver(*statuses):
    """A server that keeps each POST as (path, headers, body), and answers with `statuses`, then 200."""

    class Handler(loopback.Handler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            server.posts.append((self.path, {k.lower(): v for k, v in self.headers.items()}, body))
            self.reply(b"", server.statuses.pop(0) if server.statuses else 200, {"location": "/elsewhere"})

    with loopback.Server(Handler) as server:
        server.posts, server.statuses = [], list(statuses)
        yield server
