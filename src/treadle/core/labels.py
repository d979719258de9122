"""A run's labels. Treadle's own say how it was started, and the rest are its caller's."""

from collections.abc import Mapping

from treadle.core.errors import ConfigError

BATCH_KEY = "batch_key"  # a digest of a batch's name and of whose batch it is
ROW_KEY = "row_key"  # a digest of a row's prompt and of whose row it is, the same in any batch
RECORD_KEY = "record_key"  # the same, of its values in the file of rows, whatever the prompt makes of them
CANNED = "eval_canned"  # on a real run, some of whose calls get an eval's results and must not run

_MOST = 1000

OWN = frozenset({
    "trigger", "by", "after", "face", "event", "webhook", "hops", "repeats", "slot", "missed", "conversation",
    "slack_channel", "slack_thread", BATCH_KEY, ROW_KEY, RECORD_KEY, CANNED,
})  # fmt: skip


def given(labels: Mapping[str, str]) -> dict[str, str]:
    """The caller's. They pass to each run that comes of this one, since it holds the same person's text."""
    return {name: value for name, value in labels.items() if name not in OWN}


def checked(labels: object) -> dict[str, str]:
    if not isinstance(labels, dict) or not all(isinstance(each, str) for each in (*labels, *labels.values())):
        raise ConfigError("labels must be a dict whose keys and values are text.")
    if len(labels) > _MOST:
        raise ConfigError(
            f"A run takes at most {_MOST:,} labels, not {len(labels):,}. Put the rest in its prompt."
        )
    return labels


def refuse_own(labels: Mapping[str, str]) -> None:
    """Whoever could set these could pass for another caller, or lift a bound."""
    if taken := OWN.intersection(labels):
        raise ConfigError(f"Treadle sets the label {min(taken)!r} itself. Choose another name.")
