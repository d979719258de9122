"""What the runs of one replay share: the recording, its options, and the first difference that is found."""

from collections import defaultdict
from dataclasses import dataclass

from msgspec.structs import replace

from treadle.core.apply import begin
from treadle.core.errors import ConfigError
from treadle.core.events import Started
from treadle.core.state import State
from treadle.replay.export import Journals
from treadle.replay.redact import Redactor, is_redacted
from treadle.replay.report import Difference

_NOT_JUDGED = (
    "Changed answers were not judged: they may be better or worse. "
    "--same-answers makes them fail, and treadle eval checks them."
)
_NO_PATTERNS = "The recording is redacted. Give the same patterns with --redact."


@dataclass
class Playback:
    journals: Journals
    mask: Redactor
    live_tools: bool = False
    live_model: bool = False
    same_answers: bool = False

    def __post_init__(self) -> None:
        if self.live_tools and self.live_model:
            raise ConfigError("A replay has live tools or a live model, not both. That would be a fork.")
        if self.same_answers and not self.live_model:
            raise ConfigError("Only a live model can give another answer. Add --live-model.")
        self.difference: Difference | None = None
        self.changed_answers: list[Difference] = []
        self.notes: dict[str, None] = {}
        # By their parent, and then by its call.
        self.children: dict[str, dict[str | None, list[str]]] = defaultdict(lambda: defaultdict(list))
        for start in map(self.start, list(self.journals)[1:]):
            self.children[start.ancestors[-1]][start.call].append(start.run)

    def start(self, run: str) -> Started:
        return begin(self.journals[run][0]).start

    def same(self, recorded: object, today: object) -> bool:
        return recorded == today or self.mask(recorded) == self.mask(today)

    def find(self, difference: Difference, state: State) -> None:
        """Keep it, if it is the first."""
        if self.difference is not None:
            return
        self.difference = self._placed(difference, state)
        if is_redacted(self.difference.recorded) and not is_redacted(self.difference.today):
            self.note(_NO_PATTERNS)

    def answer_changed(self, difference: Difference, state: State) -> None:
        self.changed_answers.append(self._placed(difference, state))
        self.note(_NOT_JUDGED)

    def _placed(self, difference: Difference, state: State) -> Difference:
        coming = difference.kind in ("calls", "answer") or not (state.batch or state.conversation.reply)
        turn = max(1, state.turns + coming)
        return replace(self.mask(difference), run=state.run, agent=state.start.agent, turn=turn)

    def note(self, text: str) -> None:
        self.notes[text] = None
