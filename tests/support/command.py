"""The command line as a user meets it: in this process, as a process of its own, or on a terminal."""

import fcntl
import os
import re
import select
import struct
import subprocess
import sys
import termios
import time

from click.testing import CliRunner

from treadle.cli import main

TREADLE = [sys.executable, "-m", "treadle"]
PATIENCE = 60

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]")
# Without a controlling terminal, Ctrl-C would be a mere character.
_ON_TERMINAL = "import fcntl, termios, runpy; fcntl.ioctl(0, termios.TIOCSCTTY); runpy.run_module('treadle')"


def treadle(*args, input=None):
    """In this process, which is quick. A traceback fails the test."""
    return CliRunner().invoke(main, [str(arg) for arg in args], input=input, catch_exceptions=False)


def spawn(*args, **options):
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen([*TREADLE, *map(str, args)], **pipes | options)


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


class Terminal:
    """`raw` is all that the command has drawn, and `text` the same without escape sequences."""

    def __init__(self, *args):
        self._master, slave = os.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("HHHH", 40, 100, 0, 0))
        self.process = subprocess.Popen(
            [sys.executable, "-c", _ON_TERMINAL, *map(str, args)],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            start_new_session=True,
            env=os.environ | {"TERM": "xterm-256color", "PYTHONUTF8": "1"},
        )
        os.close(slave)
        self._data, self._seen = b"", 0

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self._master)

    @property
    def raw(self):
        return self._data.decode(errors="ignore")

    @property
    def text(self):
        return _ESCAPES.sub("", self.raw)

    @property
    def echoes(self):
        return bool(termios.tcgetattr(self._master)[3] & termios.ECHO)

    def expect(self, text):
        """Waits for this text, after what was expected before."""
        deadline = time.monotonic() + PATIENCE
        while (found := self.text.find(text, self._seen)) < 0:
            assert self._read() and time.monotonic() < deadline, f"no {text!r} in:\n{self.text[-3000:]}"
        self._seen = found + len(text)

    def type(self, keys):
        os.write(self._master, keys.encode())

    def exit_code(self):
        until(lambda: not self._read())
        return self.process.wait(PATIENCE)

    def _read(self):
        running = self.process.poll() is None  # first, since it may write its last words and then end
        if not select.select([self._master], [], [], 0.1)[0]:
            return running
        try:
            chunk = os.read(self._master, 65536)
        except OSError:
            return False
        self._data += chunk
        return bool(chunk)
