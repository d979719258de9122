"""Views for the tests of the wires, and one way to ask for a reply."""

from msgspec.structs import replace

from treadle.core.messages import Assistant, Media, Result, Results, Text, ToolSpec, User, View
from treadle.models import connect

ADD = ToolSpec(
    "add",
    "Add two numbers.",
    {
        "type": "object",
        "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}},
        "required": ["a", "b"],
    },
)
PNG = Media("image/png", b"\x89PNG\r\n\x1a\n", "chart.png")
PDF = Media("application/pdf", b"%PDF-1.7", "report.pdf")


def user(*content):
    return User(tuple(Text(part) if isinstance(part, str) else part for part in content))


def question(*content, tools=(ADD,), **options):
    return View("Be brief.", (user(*content or ["What is 17 + 38?"]),), tools, **options)


def extended(view, *messages):
    return replace(view, messages=(*view.messages, *messages))


def answered(view, reply, *content, status="ok"):
    """The next view, in which each of the reply's calls has `content` as its result."""
    results = tuple(Result(call, user(*content).content, status) for call in reply.calls)
    return extended(view, Assistant(reply.parts), Results(results))


async def ask(models, view=None, live=None, **options):
    async with connect(models if isinstance(models, list) else [models], **options) as router:
        return await router.reply(view or question(), ([] if live is None else live).append)
