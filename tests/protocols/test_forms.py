import pytest

from treadle import Request
from treadle.server.protocols.forms import message_of


@pytest.mark.parametrize(
    ("hidden", "spelt"), [("\u202e", r"\u202e"), ("\u200d", r"\u200d"), ("\U000e0041", r"\U000e0041")]
)
def test_an_approval_spells_out_what_its_arguments_or_preview_would_hide(hidden, spelt):
    request = Request("r", "approval", "run", tool="t", arguments={"a": hidden}, preview=f"+é{hidden}\n+b")
    assert message_of(request).endswith(f'  a: "{spelt}"\n\n+é{spelt}\n+b')
