"""A person's "always" for calls like this one: the rules that are offered, and what they later cover."""

from collections.abc import Sequence

from msgspec.structs import replace

from treadle.core.errors import ConfigError
from treadle.core.events import Gated
from treadle.core.messages import ToolSpec
from treadle.core.ports.tool import Arguments, Subjects
from treadle.core.rules import Permissions, judge
from treadle.core.state import State

MOST_RULES, LONGEST_RULE = 4, 200


def apply_to(
    ruling: Gated,
    state: State,
    lineage: Sequence[Permissions],
    spec: ToolSpec,
    arguments: Arguments,
    subjects: Subjects | None,
) -> Gated:
    """An `ask` becomes an `allow` if earlier grants cover the call, and otherwise gains rules to offer.

    A grant answers only what was asked then, so one for `git commit *` leaves an `ask` on `--amend` whole.
    """
    asks = [rule for each in lineage for rule in each.ask]
    reasons = ruling.by, *(rule for rule in asks if judge(Permissions(ask=[rule]), spec, arguments, subjects))
    # The agent's own `allow` rules may cover the other parts of a command, but never outweigh an `ask`.
    allowed = [*lineage[0].allow] if ruling.cause == "default" else []
    grants = [each for each in state.grants.rules if each.spec == spec and set(reasons) <= set(each.reasons)]
    allowed += [rule for each in grants for rule in each.rules]
    if grants and (found := judge(Permissions(allowed), spec, arguments, subjects)):
        by = f"{grants[-1].by or 'a person'}, for the rest of this run, with {found[1]}"
        return Gated(ruling.call, "allow", by, cause="person")
    return replace(ruling, rules=_offer(allowed, spec, arguments, subjects), reasons=reasons)


def _offer(
    allowed: list[str], spec: ToolSpec, arguments: Arguments, subjects: Subjects | None
) -> tuple[str, ...]:
    """The narrowest rules that would let this call through, if a person can read them at a glance."""
    if subjects is None:
        return (spec.name,)
    rules: dict[str, None] = {}
    for part in subjects.parts:
        if not judge(Permissions(allowed), spec, arguments, replace(subjects, parts=(part,))):
            if (pattern := subjects.similar(part)) is None and "*" in part:  # in a rule it is a wildcard
                return ()
            rules[f"{spec.name}({pattern or part})"] = None
    if len(rules) > MOST_RULES or not all(len(rule) <= LONGEST_RULE and rule.isprintable() for rule in rules):
        return ()
    try:
        return tuple(rules) if judge(Permissions([*rules, *allowed]), spec, arguments, subjects) else ()
    except ConfigError:
        return ()
