import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle import Agent, ConfigError, Limits
from treadle.core.setup import AgentSource
from treadle.runtime.agent import load

CLEAN = """\
---
name: triage
model: [anthropic:one, openai-chat:two]
context_window: 8000
tools: [ask_human, ./tools.py]
permissions:
  allow: ["add(a=1, b=*)"]
  deny: [add]
limits: {turns: 7, cost: 2.00, time: 10m, tool_time: 1m30s}
done_when: pytest -q
review: always
---
Sort reports.

Be brief.
"""


@pytest.fixture
def write(tmp_path):
    (tmp_path / "tools.py").write_text("def add(a: int, b: int) -> int:\n    return a + b\n")

    def write(content, name="agent.md"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        b"\xef\xbb\xbf" + CLEAN.encode(),
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-16"),
        CLEAN.replace("  ", "\t").replace("name: ", "name:\t"),
        CLEAN.replace("  ", "\xa0\xa0"),
        CLEAN.replace("name:", "Name:").replace("deny", "DENY").replace("time:", "Time:"),
        "\n\n" + CLEAN.replace("---\n", "--- \n"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(write, content):
    agent = Agent.load(write(content))
    assert (agent.name, agent.instructions) == ("triage", "Sort reports.\n\nBe brief.")
    assert agent.model == ["anthropic:one", "openai-chat:two"]
    assert agent.limits == Limits(turns=7, cost=2.0, time=600, tool_time=90)
    assert (agent.permissions.allow, agent.permissions.deny) == (("add(a=1, b=*)",), ("add",))
    assert [tool.spec.name for tool in agent.tools] == ["ask_human", "add"]
    assert (agent.context_window, agent.done_when, agent.review) == (8000, "pytest -q", "always")


@pytest.mark.parametrize("content", ["Just words.", "---\n---\nJust words.", "---\nmodel:\n---\nJust words."])
def test_every_key_is_optional(write, content):
    agent = Agent.load(write(content, "helper.md"))
    assert (agent.name, agent.instructions, agent.model) == ("helper", "Just words.", None)


@pytest.mark.parametrize(
    ("front", "line", "says"),
    [
        ("name: a\nmodle: x", 3, "Did you mean 'model'"),
        ("limits:\n  turns: 3\n  tokns: 5", 4, "Did you mean 'tokens'"),
        ("permissions:\n  alow: [x]", 3, "Did you mean 'allow'"),
        ("max_turns: 3", 2, "limits: {turns"),
        ("temperature: 0.2", 2, "settings: {temperature"),
        ("max_tokens: 200", 2, "settings: {max_tokens: …} for each reply, or limits: {tokens"),
        ("name: a\nmodel: [local, gpt-4o]", 3, "Did you mean 'openai:gpt-4o'"),
        ("limits:\n  time: soon", 2, "not a duration"),
        ("limits:\n  cost: 1\n  turns: -1", 4, "above zero"),
        ("limits: {turns: many}", 2, "turns"),
        ("tools: [flies]", 2, "Did you mean 'files'"),
        ("tools: [./missing.py]", 2, "missing.py"),
        ("permissions: {deny: ['shell(rm']}", 2, "not a rule"),
        ("name: a\nname: b", 3, "already given on line 2"),
        ("name: a\ndone_when: grep a: b", 3, "put quotes"),
        ("model: ${NO_SUCH_VARIABLE}", 2, "NO_SUCH_VARIABLE is not set"),
        ("agents: [./agent.md]", 2, "cannot contain itself"),
        ("review: sometimes", 2, "'always'"),
        ("output: {type: nonsense}", 2, "chema"),
        ("name: ../up", 2, "name is 1 to 64"),
        ("# a\n" * 19 + "name: a\x07\n# b", 21, "Delete that character"),
        ("description: Use when: asked\n  to\nmodle: x", 4, "Did you mean 'model'"),
        ("model: sonnet\npermisions: {}", 3, "Did you mean 'permissions'"),
        ("tools: Read\ndisalowedTools: Bash", 3, "Unknown key"),
        ("tools: [Read, files]\nflavour: x", 3, "Unknown key"),
        ("tools: [files]\ncolor: red", 3, "Unknown key"),
        ("tools: Read, shel", 2, "Did you mean 'shell'"),
        ("tools: [{files: {only: [read]}}]", 2, "has no tool 'read'"),
        ("- a list", 2, "key: value"),
    ],
)
def test_a_mistake_gets_its_line_and_what_to_do(write, front, line, says):
    path = write(f"---\n{front}\n---\n")
    with pytest.raises(ConfigError) as raised:
        Agent.load(path)
    assert str(raised.value).startswith(f"{path}:{line}: ")
    assert says in str(raised.value)


@pytest.mark.parametrize(
    ("content", "says"),
    [("---\nname: a\nText.", "never ends"), ("# Title\n---\ntools: [shell]\n---\n", "must come first")],
)
def test_front_matter_is_never_taken_for_instructions(write, content, says):
    with pytest.raises(ConfigError, match=says):
        Agent.load(write(content))


def test_variables_fill_values_and_never_change_the_structure(write, monkeypatch):
    monkeypatch.setenv("TURNS", "9")
    monkeypatch.setenv("ABOUT", "x\ntools: [shell]")
    front = "limits: {turns: ${TURNS}, time: ${TIME:-2m}}\ndescription: ${ABOUT}\ndone_when: test $${HOME}"
    agent = Agent.load(write(f"---\n{front}\n---\nKeep ${{TURNS}}."))
    assert (agent.limits.turns, agent.limits.time, agent.tools) == (9, 120, ())
    assert (agent.description, agent.done_when) == ("x\ntools: [shell]", "test ${HOME}")
    assert agent.instructions == "Keep ${TURNS}."


def test_paths_are_relative_to_the_file_that_names_them(write, monkeypatch, tmp_path):
    write("---\ntools: [../tools.py]\n---\n", "team/worker.md")
    monkeypatch.chdir("/")
    agent = Agent.load(write("---\npipeline: [team/worker.md, ./team/worker.md]\nworkspace: team\n---\n"))
    assert [stage.tools[0].spec.name for stage in agent.pipeline] == ["add", "add"]
    assert agent.workspace == tmp_path / "team"


def test_a_tiny_agents_folder_is_an_agent(write):
    write("Be kind.", "tiny (2)/PROMPT.md")
    config = {
        "model": "m",
        "endpointUrl": "http://localhost:1234",
        "servers": [{"type": "stdio", "command": "x"}],
    }
    agent = Agent.load(write(json.dumps(config), "tiny (2)/agent.json").parent)
    assert (agent.name, agent.instructions, agent.model) == ("tiny -2", "Be kind.", ["openai-chat:m"])
    assert (agent.base_url, agent.mcp is not None) == ("http://localhost:1234/v1", True)


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1},' * 9}]\n" for n in range(1, 12))


@pytest.mark.parametrize("front", [BOMB, "a: " + "[" * 5000, "a: &a [*a]", "a: " + "x" * 100_000])
def test_oversized_front_matter_is_refused(write, front):
    with pytest.raises(ConfigError, match=r"at most|more than|longer than"):
        Agent.load(write(f"---\n{front}\n---\n"))


WORDS = "name model tools limits turns permissions deny peers agents output mcp review price settings skills"
PIECES = [
    *WORDS.split(),
    *[
        ": ",
        ":",
        "\n",
        "  ",
        "- ",
        "[",
        "]",
        "{",
        "}",
        ",",
        "'",
        '"',
        "${",
        "&a ",
        "*a",
        "!!int ",
        "1",
        "null",
        "~",
        "\t",
        "\x00",
        "é",
        ".",
        "/",
        "? ",
        "%",
    ],
]


@given(st.lists(st.sampled_from(PIECES), max_size=14))
def test_any_front_matter_loads_or_gives_a_config_error(tmp_path_factory, pieces):
    path = tmp_path_factory.getbasetemp() / "fuzzed.md"
    path.write_text(f"---\n{''.join(pieces)}\n---\nBody")
    try:
        assert Agent.load(path).instructions.endswith("Body")
    except ConfigError as error:
        assert str(path) in str(error)


def test_options_override_the_file_and_a_turn_limit_reaches_the_stages_of_a_pipeline(write):
    write("---\nlimits: {turns: 2, tokens: 9}\n---\n", "stage.md")
    path = write("---\nmodel: ${UNSET}\npipeline: [stage.md]\npermissions: {allow: [a], deny: [b]}\n---\n")
    agent = load(AgentSource(str(path), {"model": "local", "allow": ["c"], "limits": {"turns": 30}}))
    assert (agent.model, agent.permissions.allow, agent.permissions.deny) == (["local"], ("a", "c"), ("b",))
    assert agent.pipeline[0].limits == Limits(turns=30, tokens=9)


@pytest.mark.parametrize(
    "rules", ["shell(rm *), shell(sudo *)", "shell(rm *) shell(sudo *)", "shell(f(a)), fetch, shell(sudo *)"]
)
def test_rules_that_run_together_are_refused_and_not_left_to_match_nothing(tmp_path, rules):
    (path := tmp_path / "a.md").write_text(f"---\npermissions:\n  deny: {rules}\n---\n")
    with pytest.raises(ConfigError, match=r"a\.md:\d: .* several rules in one"):
        Agent.load(path)
    assert Agent(permissions={"deny": ["shell(python -c f(a), g(b))", "shell(echo :), ok)"]})


def test_a_schema_file_may_have_comments_and_its_mistakes_get_their_line(tmp_path):
    (path := tmp_path / "a.md").write_text("---\noutput: ./s.json\n---\n")
    (tmp_path / "s.json").write_text('// A count.\n{"type": "integer",}')
    assert Agent.load(path).output == {"type": "integer"}
    for text, message in [('{\n"type" "integer"}', r"s\.json:2:"), ("", "one object"), ("[]", "one object")]:
        (tmp_path / "s.json").write_text(text)
        with pytest.raises(ConfigError, match=message):
            Agent.load(path)


@pytest.mark.parametrize(
    ("schema", "place"),
    [('{\n"properties": {\n"a": {"type": "strng"}}}', ":3: "), ("{\n\n,", ":3:"), ("[]", " is not")],
)
def test_a_mistake_in_a_schema_file_is_placed_in_that_file(write, schema, place):
    path = write(schema, "schema.json")
    with pytest.raises(ConfigError) as raised:
        Agent.load(write("---\noutput: schema.json\n---\n"))
    assert str(raised.value).startswith(f"{path}{place}")


@pytest.mark.parametrize("content", ["", " \r\n", "\ufeff", "---\n---\n"])
def test_an_empty_file_gets_a_warning(write, content):
    [warning] = Agent.load(write(content)).spec.warnings
    assert "agent.md is empty" in warning


def test_a_number_with_a_leading_zero_is_kept_where_text_is_meant(tmp_path):
    front = "name: 007\nsettings: {headers: {X-Account: 001234567890}}\nlimits: {turns: 010}"
    (path := tmp_path / "agent.md").write_text(f"---\n{front}\n---\n")
    agent = Agent.load(path)
    assert (agent.name, agent.settings.headers, agent.limits.turns) == (
        "007",
        {"X-Account": "001234567890"},
        10,
    )


def test_an_emoji_that_is_escaped_as_in_json_is_one_character(tmp_path):
    (path := tmp_path / "agent.md").write_text('---\ndescription: "\\ud83d\\ude00 \\ud83d"\n---\n')
    assert Agent.load(path).description == "\U0001f600 \ufffd"


@pytest.mark.parametrize("name", ['"a\\0.md"', "x" * 300])
def test_a_path_that_no_file_can_have_is_an_error_with_its_line(tmp_path, name):
    (path := tmp_path / "agent.md").write_text(f"---\nagents: [{name}]\n---\n")
    with pytest.raises(ConfigError, match=r"agent\.md:2: "):
        Agent.load(path)
