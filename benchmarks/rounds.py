"""What the benchmarks share: rounds, their median and range, and a scripted server."""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict

ROUNDS = 5


def asked_rounds():
    """The number of rounds, which may be the command's first argument."""
    return int(sys.argv[1]) if sys.argv[1:] else ROUNDS


def spread(values, form=".2f"):
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


class Figures:
    """Each round adds a value to each figure. A ratio is taken within its round."""

    def __init__(self):
        self._values = defaultdict(list)

    def add(self, figures):
        for name, value in figures.items():
            self._values[name].append(value)

    def median(self, name):
        return statistics.median(self._values[name])

    def print(self):
        for name, values in self._values.items():
            print(f"{name}: {spread(values, ',.0f' if self.median(name) >= 100 else '.2f')}", flush=True)


def against(server_arguments, main):
    """The server prints its port. `main` is given its address and the rounds, and a journal of its own."""
    command = [sys.executable, *server_arguments]
    with tempfile.TemporaryDirectory() as folder, subprocess.Popen(command, stdout=subprocess.PIPE) as server:
        os.environ |= {"TREADLE_STORE": f"{folder}/journal.db", "OPENAI_API_KEY": "not-a-real-key"}
        try:
            address = f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
            asyncio.run(main(address, asked_rounds()))
        finally:
            server.terminate()
