"""Settings and schemas, in each provider's terms."""

import json

import jsonschema
import pytest
from support.wire_views import ADD, ask, question

from treadle.core.errors import ModelError
from treadle.core.messages import Settings, ToolSpec
from treadle.models import raw_request


def body(name, **options):
    return json.loads(raw_request(name, question(**options)))


def at(value, path):
    for key in path.split("."):
        value = value.get(key) if value else None
    return value


@pytest.mark.parametrize(
    ("name", "settings", "path", "expected"),
    [
        ("openai-chat:o3", Settings(max_tokens=50), "max_completion_tokens", 50),
        ("ollama:gpt-oss", Settings(max_tokens=50), "max_tokens", 50),
        ("openai-responses:gpt-5", Settings(max_tokens=50), "max_output_tokens", 50),
        ("gemini:gemini-3-pro", Settings(max_tokens=50), "generationConfig.maxOutputTokens", 50),
        ("anthropic:claude-3-haiku-20240307", Settings(), "max_tokens", 4096),
        ("anthropic:claude-sonnet-4-20250514", Settings(), "max_tokens", 32000),
        ("anthropic:claude-haiku-4-5", Settings(temperature=0), "temperature", 0),
        ("gemini:gemini-3-pro", Settings(temperature=0), "generationConfig.temperature", 0),
        ("openai-chat:o3", Settings(effort="low"), "reasoning_effort", "low"),
        ("openai-responses:o3", Settings(effort="low"), "reasoning.effort", "low"),
        ("anthropic:claude-opus-5", Settings(effort="max"), "output_config.effort", "max"),
        ("anthropic:claude-opus-5", Settings(effort="max"), "thinking.type", "adaptive"),
        ("anthropic:claude-sonnet-4-5", Settings(4000, effort="max"), "thinking.budget_tokens", 3000),
        (
            "gemini:gemini-3-pro",
            Settings(effort="low"),
            "generationConfig.thinkingConfig.thinkingLevel",
            "LOW",
        ),
        (
            "gemini:gemini-2.5-flash",
            Settings(effort="none"),
            "generationConfig.thinkingConfig.thinkingBudget",
            0,
        ),
    ],
)
def test_a_setting_is_sent_under_the_providers_name(name, settings, path, expected):
    assert at(body(name, settings=settings), path) == expected


def test_extra_cannot_replace_the_history():
    with pytest.raises(ModelError, match="messages"):
        body("openai-chat:x", settings=Settings(extra={"messages": []}))


@pytest.mark.parametrize(
    ("model", "budget", "sent"),
    [
        ("opus-4-7", 50_000, True),
        ("haiku-5-5", 50_000, True),
        ("sonnet-5", 50_000, False),
        ("opus-5", 900, False),
    ],
)
async def test_a_task_budget_goes_only_where_it_is_taken(wire, model, budget, sent):
    wire.add("55")
    await ask(f"anthropic:claude-{model}", question(token_budget=budget))
    assert at(wire.requests[0], "output_config.task_budget.total") == (budget if sent else None)
    assert ("anthropic-beta" in wire.seen[0].headers) == sent


NATIVE = {
    "openai-chat:gpt-5": "response_format.json_schema.schema",
    "openai-responses:gpt-5": "text.format.schema",
    "anthropic:claude-sonnet-4-5": "output_config.format.schema",
    "gemini:gemini-3-pro": "generationConfig.responseJsonSchema",
}
REPORT = {
    "type": "object",
    "properties": {"title": {"enum": ["a", "b"]}, "count": {"type": "integer", "multipleOf": 2}},
    "required": ["title", "count"],
}
TREE = {"type": "object", "properties": {"children": {"type": "array", "items": {"$ref": "#/$defs/T"}}}}


@pytest.mark.parametrize(("name", "path"), NATIVE.items())
def test_an_output_schema_is_native_where_offered(name, path):
    sent = body(name, output={"$ref": "#/$defs/Report", "$defs": {"Report": REPORT}})
    jsonschema.validate({"title": "a", "count": 2}, at(sent, path))
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"title": "c", "count": 2}, at(sent, path))
    assert "multipleOf: 2" in json.dumps(sent)


@pytest.mark.parametrize(
    ("name", "schema"),
    [
        ("openai-chat:llama", REPORT),  # a grammar would rule out calls
        ("gemini:gemini-2.5-pro", REPORT),
        ("anthropic:claude-3-7-sonnet", REPORT),
        ("anthropic:claude-opus-5", {"$ref": "#/$defs/T", "$defs": {"T": TREE}}),
        ("anthropic:claude-opus-5", {"type": "object", "additionalProperties": {"type": "integer"}}),
        ("openai-responses:gpt-5", {"type": "array", "items": REPORT}),
    ],
)
def test_an_output_schema_that_would_be_rejected_is_not_sent(name, schema):
    sent = body(name, output=schema)
    assert not any(at(sent, path) for path in NATIVE.values())


def test_strict_mode_is_used_only_where_it_changes_no_meaning():
    def strict(schema):
        return at(body("openai-chat:llama", tools=(), output=schema), "response_format.json_schema.strict")

    assert strict(REPORT) is True
    assert strict(REPORT | {"required": ["title"]}) is False


def test_openais_models_from_before_structured_outputs_are_sent_no_schema():
    names = ["gpt-3.5-turbo", "gpt-4", "gpt-4-turbo", "gpt-4o-2024-05-13", "gpt-4o", "gpt-4.1"]
    native = [name for name in names if "response_format" in body(f"openai-chat:{name}", output=REPORT)]
    assert native == ["gpt-4o", "gpt-4.1"]


def branch(kind, name):
    properties = {"kind": {"const": kind}, name: {"type": "array"}}
    return {
        "type": "object",
        "properties": properties,
        "required": ["kind", name],
        "additionalProperties": False,
    }


@pytest.mark.parametrize(
    ("schema", "valid"),
    [
        (
            {
                "anyOf": [{"$ref": "#/definitions/A"}, branch("b", "y")],
                "definitions": {"A": branch("a", "x")},
            },
            [{"kind": "a", "x": []}, {"kind": "b", "y": [1]}],
        ),
        (
            ADD.parameters | {"required": [], "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
            [{"a": 1}, {"b": 1}],
        ),
        (
            {"allOf": [ADD.parameters, {"properties": {"anyOf": {"const": None}}}]},
            [{"a": 1, "b": 2, "anyOf": None}],
        ),
        ({"$ref": "#/$defs/T", "$defs": {"T": TREE}}, [{"children": [{"children": []}]}]),
        (
            {"anyOf": [{"$ref": "#/anyOf"}, {"$ref": "#/$defs/L"}], "$defs": {"L": {"$ref": "#/$defs/L"}}},
            [{}],
        ),
    ],
)
async def test_a_tools_schema_is_adapted_and_still_takes_every_valid_call(wire, model, schema, valid):
    wire.add("55")
    before = json.dumps(schema)
    await ask(model, question(tools=(ToolSpec("pick", "", schema),)))
    sent = wire.seen[0].schemas["pick"]
    for arguments in valid:
        jsonschema.validate(arguments, sent)
        assert arguments.keys() <= sent["properties"].keys()
    assert json.dumps(schema) == before
    assert not model.startswith("gemini") or '"const"' not in json.dumps(sent)


@pytest.mark.parametrize(
    "schema",
    [
        {"properties": [], "required": True, "anyOf": 3},
        {"properties": {"a": {"enum": 3, "properties": 1, "$ref": 7}, "b": True}, "required": [{}]},
        {"anyOf": [{"properties": "x", "required": [1, None]}]},
    ],
)
async def test_one_malformed_schema_does_not_fail_the_request(wire, model, schema):
    wire.add("55")
    await ask(model, question(tools=(ToolSpec("odd", "", schema), ADD)))
    assert wire.seen[0].tools == ["odd", "add"]
