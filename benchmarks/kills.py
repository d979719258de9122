"""Kill real processes with SIGKILL at random moments, and count payments in a file outside the journal.

python benchmarks/kills.py [KILLS]
"""

import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.killing import kill_repeatedly

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        tally = kill_repeatedly(int(sys.argv[1]) if sys.argv[1:] else 1000, folder)
    print(tally)
    sys.exit(bool(tally.repeated or tally.missed or tally.lost))
