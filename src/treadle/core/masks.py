"""A tool gets exactly what the model wrote, and a mask that the model copied is never passed off as data.

A model may write a secret's text by chance, as when a password is also a column's name. The journal masks
it, and notes which secret each mask was, by a digest. The call is made whole again from the secrets that
the process knows. A mask that the model itself wrote has no digest, so it never becomes a secret.
"""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from treadle.core.calls import derive_id
from treadle.core.errors import ToolError
from treadle.core.messages import Call, Part, Reply
from treadle.core.secrets import MARK


def masked(reply: Reply, secrets: Sequence[str]) -> Reply:
    """`secrets` are the longest first."""
    parts = tuple([_masked(part, secrets) for part in reply.parts])
    return reply if parts == reply.parts else replace(reply, parts=parts)


def _masked(call: Part, secrets: Sequence[str]) -> Part:
    if not isinstance(call, Call) or not (found := [each for each in secrets if each in call.arguments]):
        return call
    pattern = re.compile("|".join(map(re.escape, [*found, MARK])))
    digests = ["" if each == MARK else _digest(call, each) for each in pattern.findall(call.arguments)]
    return replace(call, arguments=pattern.sub(MARK, call.arguments), masks=tuple(digests))


def as_written(call: Call, secrets: Sequence[str]) -> Call:
    if not call.masks:
        return call
    known = {"": MARK} | {_digest(call, secret): secret for secret in secrets}
    first, *rest = call.arguments.split(MARK)
    if len(rest) != len(call.masks) or not known.keys() >= set(call.masks):
        raise ToolError(
            "The call did not run: a part of its arguments was kept out of the journal as a secret, and this "
            "process cannot put it back. Make the call again."
        )
    pieces = [known[digest] + text for digest, text in zip(call.masks, rest, strict=True)]
    return Call(call.id, call.tool, first + "".join(pieces))


def refuse_a_copy(call: Call) -> None:
    """For a run whose model has been shown a mask. In any other, the same letters are only text."""
    if "" in call.masks if call.masks else MARK in call.arguments:
        raise ToolError(
            f"The call did not run: its arguments hold {MARK}, which only stands for a secret that you are "
            "not shown, and would take its place. Edit just the parts around it, and leave the secret alone."
        )


def _digest(call: Call, secret: str) -> str:
    return derive_id(call.id, secret, length=8)
