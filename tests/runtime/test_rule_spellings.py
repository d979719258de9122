"""A rule means what it looks like, or is refused."""

import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.wire import call, calls

from treadle import Agent, ConfigError, Permissions, Runs
from treadle import events as e
from treadle.core.messages import ToolSpec
from treadle.core.rules import judge

PAY = ToolSpec("pay", "", {"properties": {"to": {}, "amount": {}}})
COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "clés") for form in ("NFC", "NFD"))


def verdict(arguments, **rules):
    ruling = judge(Permissions(**rules), PAY, arguments, None)
    return ruling and ruling[0]


@pytest.fixture
def gated(model, tmp_path, monkeypatch):
    """The verdict on one call of a built-in tool, in the workspace `~/work`."""
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "work").mkdir()

    async def run(asked, **rules):
        model(asked, "Done.")
        agent = Agent(tools=["files", "shell"], workspace=tmp_path / "work", permissions=rules)
        events = await Runs().events((await agent.run("Go")).run)
        return next(event.verdict for event in events if isinstance(event, e.Gated))

    return run


@pytest.mark.parametrize(
    "rule",
    [
        "shell(ls\xa0*)", "shell(ls\u2009-l\u3000*)", "shell(l\u200bs *)", "\ufeffshell\u200e(ls *)\u200b",
        "shell(ls  -l\t*)", "shell(ls \u2013l *)", "shell(ls \u2212l \u2014all)",
        "shell\uff08ls \uff0a\uff09", "\u201cshell(ls *)\u201d", "\u2018shell\u2019", "`shell(ls *)`",
        "shell(\u201cls *\u201d)", "shell('ls *')", "shell(ls:*)", "shell(ls\xa0-l:*)",
        "shell(command=\u201cls *\u201d)", "shell(ls -[a-z] *)", "shell({ls,cat} *)", "shell(ls **)",
    ],
    ids=ascii,
)  # fmt: skip
async def test_a_shell_rule_means_what_it_looks_like(gated, rule):
    listing = call("shell", command="ls -l --all")
    assert await gated(listing, allow=["shell"], deny=[rule]) == "deny"
    assert await gated(listing, allow=[rule]) == ("ask" if "[" in rule else "allow")


@pytest.mark.parametrize(
    "pattern",
    [
        f"{DECOMPOSED}/*", "\u201c*.pem\u201d", "'*.pem'", "\uff0a.pem", "*.pem\u200b", "*/my\xa0key*",
        "*/my  key*", "*/my key\u20131.pem", "*/my key-?.pem", "*/my key-[0-9].pem", "*.{pem,key}",
        "*.key, *.pem", f"{COMPOSED}\\*", "~/work", "~/*/cl*", f"$HOME/work/{COMPOSED}",
        f"../work/{COMPOSED}", "~/link/cl*", "shortcut",
    ],
    ids=ascii,
)  # fmt: skip
async def test_a_path_is_denied_or_hidden_by_a_pattern_that_looks_like_it(
    pattern, model, tmp_path, monkeypatch
):
    monkeypatch.setenv("HOME", str(tmp_path))
    (folder := tmp_path / "work" / COMPOSED).mkdir(parents=True)
    (tmp_path / "link").symlink_to("work")
    (tmp_path / "work" / "shortcut").symlink_to(COMPOSED)
    (folder / "my key-1.pem").write_text("word: swordfish")
    reads = calls(call("read_file", path=f"{COMPOSED}/my key-1.pem"), call("search_files", pattern="word"))
    for fields in (
        {"tools": ["files"], "permissions": {"deny": [f"read_file({pattern})"]}},
        {"tools": [{"files": {"hide": [pattern]}}]},
    ):
        wire = model(reads, "Done.")
        await Agent(workspace=tmp_path / "work", **fields).run("Go")
        assert b"swordfish" not in wire.seen[-1].raw


async def test_a_folder_of_the_workspace_is_not_taken_for_one_above_it(model, tmp_path):
    (tmp_path / "a").write_text("swordfish")
    wire, top = model(call("read_file", path="a"), "Done."), f"/{tmp_path.parts[1]}"
    rules = {"deny": [f"read_file({top})", "read_file(.)"]}
    await Agent(tools=[{"files": {"hide": [top]}}], workspace=tmp_path, permissions=rules).run("Go")
    assert wire.seen[1].results == ["swordfish"]


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        *(
            (each, "allow")
            for each in ["./docs/*", "~/work/docs/*", "docs/", "docs/**/*.md", "docs/*.{md,txt}"]
        ),
        *((each, "ask") for each in ["/*", "~/docs/*", "../*", "src/**/*.md"]),
    ],
)
async def test_an_allowed_path_may_be_written_from_the_workspace_or_from_home(gated, pattern, expected):
    assert (
        await gated(call("write_file", path="docs/a.md", content=""), allow=[f"write_file({pattern})"])
        == expected
    )


@pytest.mark.parametrize(
    "pattern",
    [
        "ammount=5", "Amount=5", "ammount=*", "amount: 5", "amount == 5", "to=eve amount=5",
        "to=eve; amount=5", "to=eve, ammount=5", "to=eve, to=bob", "to=\u201ceve\u201d, amount='5'",
        "to\u200b=eve", "amount=5.00", "to\uff1deve\uff0camount=5", "to=ev?", "amount=[1-9]",
    ],
    ids=ascii,
)  # fmt: skip
def test_a_named_parameter_is_found_however_it_is_written(pattern):
    assert verdict({"to": "eve", "amount": 5}, deny=[f"pay({pattern})"]) == "deny"
    assert pattern == "ammount=*" or not verdict({"to": "ann", "amount": 70}, deny=[f"pay({pattern})"])


@pytest.mark.parametrize(
    "pattern",
    [
        "eve|bob", "eve | bob", "[eve, bob]", "['eve','bob']", "eve, bob", "eve,bob", "(eve|bob)", "e*|b*",
        "eve or bob", "eve; bob", "^(eve|bob)$", "^ev|ob$", ".*v.*|.*o.*", "ev..., bo\u2026",
    ],
    ids=ascii,
)  # fmt: skip
def test_a_list_or_a_regular_expression_denies_each_value_and_allows_none(pattern):
    for rule in (f"pay(to={pattern})", f"pay(to={pattern}, amount=5)", f"pay({pattern})"):
        payments = [{"to": name, "amount": 5} for name in ("eve", "bob", "ann")]
        assert [verdict(each, deny=[rule]) for each in payments] == ["deny", "deny", None]
        assert [verdict(each, ask=[rule]) for each in payments] == ["ask", "ask", None]
        assert not any(verdict(each, allow=[rule]) for each in payments)


@pytest.mark.parametrize(
    "pattern",
    [
        "ls|mv *", "mv|ls *", "mv *|ls *", "ls -a|-l *", "ls (-a|-l) *", "[mv, ls]", "ls .*", "ls.*", "^ls",
        "^(mv|ls) ", r"^ls\s+-l\b", "ls ...", "ls <folder>",
    ],
)  # fmt: skip
async def test_a_command_is_denied_by_a_list_or_a_regular_expression_but_not_allowed(gated, pattern):
    listing, rules = call("shell", command="ls -l ."), [f"shell({pattern})"]
    assert await gated(listing, allow=["shell"], deny=rules) == "deny"
    assert await gated(call("shell", command="echo ls"), allow=["shell"], deny=rules) == "allow"
    assert await gated(listing, allow=rules) == "ask"


@pytest.mark.parametrize(
    ("pattern", "hit", "miss"),
    [
        ("echo * | cat", "echo a | cat", "echo a"), ("echo *|cat", "echo a|cat", "echo a"),
        ("*echo*|*cat*", "echo a|cat", "echo a"), ("echo|cat", "echo|cat", "ls"), ("ls .*", "ls .a", "echo"),
        ("echo {a,ls,b} *", "echo ls", "ls"), ("echo (a|ls|b) *", "echo ls", "ls"),
        ("ls ./...", "ls ./...", "ls ./a"),
    ],
)  # fmt: skip
async def test_a_pipe_or_a_dot_in_a_command_keeps_its_meaning(gated, pattern, hit, miss):
    rules = {"allow": ["shell"], "deny": [f"shell({pattern})"]}
    assert [await gated(call("shell", command=each), **rules) for each in (hit, miss)] == ["deny", "allow"]


@pytest.mark.parametrize(
    ("pattern", "hit", "miss"),
    [
        (".*", ".env", "a"), ("**/.*", "src/.env", "src/a"), ("key.*", "key.pem", "keys"),
        (".env", ".env", "src/.env"), ("**/.env", "src/.env", "a.env"), (".env|*.pem", "a.pem", "a"),
        (r"\.pem$", "src/a.pem", "a.pem.md"), (".*rc", ".bashrc", "src/a"),
    ],
)  # fmt: skip
async def test_a_rule_covers_the_paths_that_it_looks_like_and_no_others(gated, pattern, hit, miss):
    deny = [f"read_file({pattern})"]
    assert [await gated(call("read_file", path=each), deny=deny) for each in (hit, miss)] == ["deny", "allow"]


def test_a_value_under_an_unknown_name_asks_and_says_why():
    rules = Permissions(deny=["pay(recipient=eve)"])
    ruling, why = judge(rules, PAY, {"to": "eve"}, None)
    assert (ruling, "no parameter 'recipient'" in why) == ("ask", True)
    assert judge(rules, PAY, {"to": "ann"}, None) is None


@pytest.mark.parametrize(
    ("pattern", "value"),
    [
        ("eve", " eve\n"), ("eve", "e\u200bve"), ("eve", "\uff45ve"), ("eve ann", "eve\xa0 ann"),
        ("o'neil", "o\u2019neil"), ("a-b*", "a\u2011b"), ("1000", "1,000.00"), ("1000.0", 1000),
        ("1000", "1e3"), ("DE893704", "DE89 3704"), ("None", None),
    ],
    ids=ascii,
)  # fmt: skip
def test_an_argument_that_looks_like_a_pattern_is_denied_by_it_but_not_allowed(pattern, value):
    assert verdict({"to": value}, deny=[f"pay(to={pattern})"]) == "deny"
    assert verdict({"to": value}, allow=[f"pay(to={pattern})"]) is None


@pytest.mark.parametrize(
    ("pattern", "hit", "miss"),
    [
        ("*[spam]*", "a [SPAM] b", "a message"), ("*?", "why?", "because"), ("*\u2014*", "a\u2014b", "a-b"),
        ("*\u200b*", "a\u200bb", "ab"), ("token=*", "token=1", "other"), ("CC=gcc *", "CC=gcc make", "gcc a"),
        ("https://a/?*", "https://a/?q", "https://a/b"), ("*hello, world*", "hello, world", "hello"),
        ('"quoted"', '"quoted"', "other"), ("dd if=a*", "dd if=a", "dd"), ("to:*", "to: a", "a"),
        ("1,000", "1000", "1"), ("10.1.*", "10.1.0.1", "10.10.0.1"), ("*<b>*", "<b>", "b"),
        ("*|*", "a|b", "a"),
    ],
    ids=ascii,
)  # fmt: skip
def test_a_pattern_that_is_plain_text_keeps_its_meaning(pattern, hit, miss):
    assert [verdict({"to": each}, deny=[f"pay({pattern})"]) for each in (hit, miss)] == ["deny", None]


@pytest.mark.parametrize(
    ("rule", "says"),
    [
        ("shell(rm *", "not a rule"),
        ("shell(\u200b)", "not a rule"),
        ("pay\uff0crefund", "not a rule"),
        ("\u201cshell(rm *)\u201d, \u201cshell(mv *)\u201d", "several rules"),
        ("shell(rm *)\xa0shell(mv *)", "several rules"),
        ("pay(amount > 100)", "policy"),
        ("pay(to=eve, amount>=${LIMIT:-5})", "policy"),
        ("shell(git: push)", "Expected `str`"),
    ],
    ids=ascii,
)
def test_a_rule_that_cannot_mean_what_it_looks_like_is_refused_with_its_line(tmp_path, rule, says):
    (path := tmp_path / "a.md").write_text(
        f"---\npermissions:\n  deny:\n    - pay\n    - {rule}\n---\n", "utf-8"
    )
    with pytest.raises(ConfigError, match=rf"a\.md:5: .*{says}"):
        Agent.load(path)


def test_rules_are_not_taken_for_instructions_because_of_a_retyped_fence(tmp_path):
    (path := tmp_path / "a.md").write_text("\u200b---\xa0\npermissions: {deny: [a]}\n---\xa0\nHi.", "utf-8")
    assert Agent.load(path).instructions == "Hi."
    path.write_text("\u2014\npermissions: {deny: [a]}\n\u2014\nHi.", "utf-8")
    with pytest.raises(ConfigError, match=r"a\.md:1: .*three hyphens"):
        Agent.load(path)


def test_a_list_of_rules_is_not_lost_to_a_second_one_in_other_letters(tmp_path):
    (path := tmp_path / "a.md").write_text("---\npermissions:\n  deny: [a]\n  Deny: [b]\n---\n")
    with pytest.raises(ConfigError, match=r"a\.md:4: 'deny' was already given"):
        Agent.load(path)


LOOKALIKES = {
    " ": " \xa0\u202f\t", "-": "-\u2010\u2013\u2212", "*": "*\uff0a\u2217", "(": "(\uff08", ")": ")\uff09",
    "'": "'\u2019", "=": "=\uff1d",
}  # fmt: skip


def retyped(text):
    def character(each):
        return st.tuples(
            st.sampled_from(LOOKALIKES.get(each, each)), st.sampled_from(["", "", "\u200b", "\xad"])
        )

    return st.tuples(*map(character, text)).map(lambda pairs: "".join(map("".join, pairs)))


@given(retyped("pay(to=mary-ann o'neil*)"), retyped("mary-ann o'neil"))
def test_no_retyping_of_a_rule_or_an_argument_changes_what_is_denied(rule, name):
    assert [verdict({"to": each}, deny=[rule]) for each in (name, "mary")] == ["deny", None]
