import re
import runpy
from pathlib import Path

import pytest
from support.command import treadle

GUIDE = Path(__file__).parents[2] / "docs" / "replay.md"


def test_the_guides_test_is_red_before_its_fix_and_green_after():
    blocks = re.findall(
        r"^```(python|markdown|text)[^\n]*\n(.*?)^```$", GUIDE.read_text("utf-8"), re.M | re.S
    )
    tools, agent, bad_run, test, fixed, shown = (code for _, code in blocks)
    for name, text in {"tools.py": tools, "agent.md": agent, "bad.py": bad_run, "test.py": test}.items():
        Path(name).write_text(text)
    runpy.run_path("bad.py")
    guard = runpy.run_path("test.py")["test_a_person_is_asked_before_that_refund"]
    with pytest.raises(AssertionError, match="does just what it did"):
        guard()
    Path("agent.md").write_text(fixed)
    guard()
    printed = treadle("replay", "recordings/big-refund.jsonl", "-a", "agent.md").stdout
    assert re.sub("run .*", "", printed) == re.sub("run .*", "", shown)
