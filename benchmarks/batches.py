"""The peak memory and CPU of `treadle run --each`, by the number of rows, against a scripted server.

python benchmarks/batches.py [ROUNDS]
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from rounds import asked_rounds, spread
from support.wire import Wire

SIZES = 1_000, 10_000


def measure(rows: int) -> tuple[float, float]:
    """Megabytes, and milliseconds of CPU for each row."""
    with tempfile.TemporaryDirectory() as folder, Wire(lambda seen: seen.prompt) as wire:
        lines = (f"Customer {n},{'A note on the order. ' * 25}\n" for n in range(rows))
        Path(folder, "rows.csv").write_text("name,note\n" + "".join(lines))
        # A process's peak starts at its parent's size, so a small one stands between.
        peak = (
            "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True);"
            "u = resource.getrusage(resource.RUSAGE_CHILDREN); print(u.ru_maxrss, u.ru_utime + u.ru_stime)"
        )
        command = "run", "--each", "rows.csv", "--store", "runs.db", "-q", "Greet {name}. {note}"
        *results, used = subprocess.check_output(
            [sys.executable, "-c", peak, sys.executable, "-m", "treadle", *command],
            cwd=folder,
            env=os.environ | wire.env,
        ).splitlines()
    assert len(results) == len(wire.seen) == rows
    kilobytes, seconds = map(float, used.split())
    return kilobytes / 1024, 1000 * seconds / rows


if __name__ == "__main__":
    rounds = [[measure(rows) for rows in SIZES] for _ in range(asked_rounds())]
    for rows, results in zip(SIZES, zip(*rounds, strict=True), strict=True):
        memory, cpu = zip(*results, strict=True)
        print(f"{rows:,} rows: {spread([*memory])} MB, {spread([*cpu])} ms of CPU a row")
    print("memory, as a ratio:", spread([large[0] / small[0] for small, large in rounds]))
