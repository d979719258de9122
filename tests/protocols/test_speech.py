from ag_ui.core import RunAgentInput
from hypothesis import given
from hypothesis import strategies as st

from treadle import Agent
from treadle.core.events import Asking, Delta, Replied, Retrying
from treadle.core.messages import Reply, Text
from treadle.server.protocols.agui_events import Teller
from treadle.server.protocols.speech import Speech


@given(st.lists(st.text("ab", min_size=1), min_size=1, max_size=5), st.data())
def test_the_last_message_is_the_whole_reply_whichever_live_events_were_lost(deltas, data):
    live = [Asking(1), *map(Delta, deltas)]
    events = [event for event in live if data.draw(st.booleans())]
    speech, whole = Speech(answer_only=False), "".join(deltas)
    pieces = [
        piece for event in [*events, Replied(Reply((Text(whole),), "end"))] for piece in speech.pieces(event)
    ]
    assert "".join(piece.text for piece in pieces if piece.message == pieces[-1].message) == whole


def test_a_retry_names_the_void_message_and_begins_another():
    speech = Speech(answer_only=False)
    [broken] = [piece for event in (Asking(1), Delta("Hal")) for piece in speech.pieces(event)]
    assert speech.abandoned() == [broken.message]
    [fresh] = [piece for event in (Retrying("cut"), Delta("Hello")) for piece in speech.pieces(event)]
    assert speech.abandoned() == [fresh.message] != [broken.message]


def test_ag_ui_declares_a_reply_that_broke_off_void():
    teller = Teller(RunAgentInput(thread_id="t", run_id="r", messages=[]), "run", Agent(), may_decide=True)
    start, _, end, void = [
        told for event in (Asking(1), Delta("Hal"), Retrying("cut")) for told in teller.events(event)
    ]
    assert end.type == "TEXT_MESSAGE_END"
    assert (void.name, void.value) == ("treadle.void", {"messageIds": [start.message_id]})
