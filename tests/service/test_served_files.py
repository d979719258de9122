"""What a served agent may write beside the agents."""

import json
from pathlib import Path

from service.kit import reaches, start, working

from treadle import Agent, export


async def test_an_agent_cannot_add_an_agent_to_its_service_or_change_anothers_tools(wire):
    Path("agent.md").write_text("---\ntools: [files]\npermissions: {allow: ['*']}\n---\n")
    Path("other.md").write_text("---\ntools: [./theirs.py]\n---\n")
    Path("theirs.py").write_text("def one(): ...")
    expected = {"new.md": "waiting", "theirs.py": "waiting", "README.md": "done", "out/a.md": "done"}
    async with working(".") as http:
        for path, outcome in expected.items():
            run = await start(http, prompt=f"call write_file {json.dumps({'path': path, 'content': ''})}")
            await reaches(http, run, outcome)
            assert Path(path).exists() == (path != "new.md")


async def test_an_export_holds_no_path_from_the_rules(wire):
    outcome = await Agent(tools=["files"], permissions={"deny": ["read_file(/home/ann/*)"]}).run("Go")
    await export(outcome.run, "run.jsonl")
    assert "/home/ann" not in Path("run.jsonl").read_text()
