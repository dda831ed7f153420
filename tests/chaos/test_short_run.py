from tests.chaos.faults import deck_for
from tests.chaos.run import run


def test_every_event_has_one_right_vector_after_every_kind_of_fault(java, tmp_path):
    deck = deck_for(brokers=1)
    outcome = run(tmp_path, seed=1, faults=len(deck))
    assert outcome.faults.keys() == deck.keys()
    assert outcome.layouts > 1
    assert outcome.untidy["late"] > 0
    assert len(outcome.pauses.splitlines()) == len(deck) + 2
