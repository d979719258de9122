"""Three workers on a real PostgreSQL. Two are killed, one is frozen and thawed, and the database crashes.

python benchmarks/fleet.py [RUNS]
"""

import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.fleet import trial
from support.postgres import running_cluster

if __name__ == "__main__":
    runs, began = int(sys.argv[1]) if sys.argv[1:] else 1000, time.monotonic()
    with running_cluster() as cluster, tempfile.TemporaryDirectory() as folder:
        report = trial(cluster, Path(folder), runs, concurrency=max(runs // 40, 1))
    print(f"runs: {report.accepted} accepted, {report.done} done, {report.delivered} delivered")
    print(f"effects: {len(report.repeated)} repeated, {len(report.missing)} missing")
    print(f"calls cut short and put to a person: {report.uncertain}")
    print(f"cron: {len(report.slots)} slots, seconds between them: {sorted(report.slot_gaps)}")
    for fault, (held, seconds) in report.takeovers.items():
        print(f"worker {fault}: the last of its {held} runs was taken over after {seconds:.1f} s")
    print(f"took {time.monotonic() - began:.0f} s")
    whole = runs == report.done == report.delivered and report.slot_gaps == {2}
    prompt = all(seconds < 30 for _, seconds in report.takeovers.values())
    sys.exit(not (whole and prompt) or bool(report.repeated or report.missing))
