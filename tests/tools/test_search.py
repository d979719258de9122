import pytest

from treadle.core.messages import ToolSpec
from treadle.core.ports.tool import Tool
from treadle.tools.search import defer


def make(name, description="", source="mcp:crm", **options):
    parameters = {
        "type": "object",
        "properties": {"id": {"type": "string", "description": "Which one. " * 10}},
    }
    return Tool(ToolSpec(name, description, parameters, source=source, **options), call=None)


NOUNS = [
    "issue",
    "invoice",
    "contact",
    "branch",
    "repository",
    "calendar_event",
    "comment",
    "label",
    "order",
    "user",
]
MANY = [
    make(f"{server}__{verb}_{noun}", f"{verb.title()} a {noun} in {server}.", f"mcp:{server}")
    for server in ("github", "jira", "crm", "shop", "wiki")
    for verb in ("create", "delete", "list", "get", "update", "close")
    for noun in NOUNS
] + [make("sky__getForecast", "Tomorrow's weather for a city.", "mcp:sky")]


def test_tools_that_fit_are_left_alone():
    few = MANY[:30]
    assert defer(few, None) is few
    assert defer(few, 4000)[-1].spec.name == "search_tools"


async def test_the_bulky_sources_are_deferred_and_the_rest_stay():
    own = [make("shell", source="builtin"), make("recall", source="treadle"), make("mine", source="python")]
    tools = defer([*own, make("hidden", source="treadle", deferred=True), *MANY], None)
    shown = [tool.spec.name for tool in tools if not tool.spec.deferred]
    assert shown == ["shell", "recall", "mine", "sky__getForecast", "search_tools"]
    assert "jira (60): create_issue" in tools[-1].spec.description
    assert (await tools[-1].call({"query": "hidden"}, None)).loads == ()


@pytest.mark.parametrize(
    ("query", "first"),
    [
        ("create a github issue", "github__create_issue"),
        ("listing the repositories in Jira", "jira__list_repository"),
        ("shop deleteCalendarEvent", "shop__delete_calendar_event"),
        ("closing wiki branches", "wiki__close_branch"),
        ("crm__get_user, crm__get_order", "crm__get_order"),
    ],
)
async def test_the_best_match_comes_first(query, first):
    output = await defer(MANY, None)[-1].call({"query": query}, None)
    assert output.loads[0] == first
    assert len(output.loads) <= 5
