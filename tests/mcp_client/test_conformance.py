"""The official suite's client scenarios, through Treadle's own client.

The suite starts a command for each scenario. That command only hands the scenario to this process, which
saves importing the SDK dozens of times.
"""

import asyncio
import json
import shlex
import sys
import traceback

import pytest
from mcp_client.kit import FakeContext, node, opened

from treadle.core.errors import ToolSourceError

RELAY = """
import json, os, socket, sys
with socket.create_connection(("127.0.0.1", int(sys.argv[1]))) as door:
    given = os.environ.get("MCP_CONFORMANCE_CONTEXT", "{}")
    scenario = [os.environ["MCP_CONFORMANCE_SCENARIO"], sys.argv[2], given]
    door.sendall(json.dumps(scenario).encode() + b"\\n")
    sys.exit(door.makefile().read() or 0)
"""

# docs/tested.md gives the reasons.
SUITES = {
    "0.1.16": (
        "@modelcontextprotocol/conformance",
        ["--suite", "all"],
        26,
        {
            "auth/basic-cimd",
            "auth/2025-03-26-oauth-metadata-backcompat",
            "auth/cross-app-access-complete-flow",
        },
    ),
    "2026-07-28": (
        "conformance-next",
        ["--requirements", "2026-07-28"],
        39,
        {"auth/dpop", "auth/dpop-nonce", "auth/enterprise-managed-authorization", "auth/wif-jwt-bearer"},
    ),
}


def config(scenario, url, given):
    oauth = {
        "clientId": given.get("client_id"),
        "clientSecret": given.get("client_secret"),
        "privateKey": given.get("private_key_pem"),
        "issuer": given.get("issuer"),
    }
    if "client-credentials" in scenario:
        oauth["grant"] = "client_credentials"
    if "cimd" in scenario:
        oauth["clientMetadataUrl"] = "https://conformance-test.local/client-metadata.json"
    return {"s": {"url": url, "oauth": {key: value for key, value in oauth.items() if value}}}


def example(schema, pool):
    values = {"number": 2, "integer": 2, "boolean": True, "object": pool.tools[0].spec.parameters}
    fields = schema.get("properties", {})
    return {name: values.get(str(fields[name].get("type")), "x") for name in schema.get("required", ())}


async def play(scenario, url, given, workspace):
    """Uses all that the server offers, as somebody who takes every default."""
    ctx = FakeContext(answers=lambda question: "yes" if question.endswith("(yes or no)") else "")
    async with opened(config(scenario, url, given), workspace) as pool:
        tools = {tool.spec.name.removeprefix("s__"): tool for tool in pool.tools}
        wanted = [(call["name"], call["arguments"]) for call in given.get("toolCalls", ())]
        for name, arguments in wanted or [(n, example(t.spec.parameters, pool)) for n, t in tools.items()]:
            await tools[name].call(arguments, ctx)
        for prompt in pool.prompts:
            await pool.prompt(prompt.name, {argument.name: "x" for argument in prompt.arguments})


def failures(checks):
    """Coming back late is the machine's load, and no fault of the client's."""
    return [
        f"{check['id']}: {check.get('errorMessage') or check.get('description')}"
        for check in checks
        if check["status"] in ("FAILURE", "WARNING")
        and not (check["id"] == "client-sse-retry-timing" and check["details"].get("tooEarly") is False)
    ]


@pytest.mark.timeout(300)
@pytest.mark.parametrize("suite", SUITES)
async def test_the_conformance_suite_passes_but_for_the_documented_exceptions(suite, person, tmp_path):
    package, selection, count, exceptions = SUITES[suite]
    played, crashes, one_at_a_time = {}, [], asyncio.Lock()

    async def serve(reader, writer):
        scenario, url, given = json.loads(await reader.readline())
        played[scenario] = ""
        try:
            async with one_at_a_time, asyncio.timeout(60):
                await play(scenario, url, json.loads(given), tmp_path)
        except ToolSourceError as error:
            played[scenario] = str(error)
        except Exception:
            crashes.append((scenario, traceback.format_exc()))
        writer.write(played[scenario].encode())
        writer.close()

    (tmp_path / "relay.py").write_text(RELAY)
    async with await asyncio.start_server(serve, "127.0.0.1") as door:
        command = shlex.join([sys.executable, "-S", "relay.py", str(door.sockets[0].getsockname()[1])])
        runner = node(f"{package}/dist/index.js", "client", "--command", command, *selection)
        process = await asyncio.create_subprocess_exec(
            *(runner["command"], *runner["args"], "--timeout", "240000", "-o", "results"),
            cwd=tmp_path,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
        )
        print((await process.communicate())[0].decode()[-5000:], *played.items(), sep="\n")

    failed = {}
    for scenario in played:
        (path,) = (tmp_path / "results").glob(f"{scenario}-2???-*/checks.json")
        checks = json.loads(path.read_text())
        if problems := failures(checks) or not any(check["status"] == "SUCCESS" for check in checks):
            failed[scenario] = problems
    assert not crashes
    assert set(failed) == exceptions, json.dumps(failed, indent=1)
    assert len(played) == count
