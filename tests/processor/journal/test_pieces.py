import random

import pytest

from f3.processor.journal import pieces
from f3.processor.journal.base import Base
from f3.processor.journal.pieces import Joiner, split
from f3.processor.journal.sequencer import Sequencer
from tests.formats.write import sample_journal
from tests.support.journals import Player


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(pieces, "PIECE_BYTES", 100)


def joined(messages):
    joiner = Joiner()
    return [record for offset, message in messages for record in joiner.join(offset, message)]


def test_records_whose_pieces_are_interleaved_take_effect_at_their_last_pieces():
    draw = random.Random(1)
    records = [draw.randbytes(size) for size in (0, 99, 100, 101, 200, 950, 1000)]
    waiting, messages, finished = {record: list(split(record)) for record in records}, [], []
    while waiting:
        messages.append(waiting[record := draw.choice(list(waiting))].pop(0))
        if not waiting[record]:
            del waiting[record]
            finished.append(record)
    assert joined(enumerate(messages)) == finished


@pytest.mark.parametrize("order", [[0, 1], [1, 2], [0, 2], [0, 2, 1], [0, 1, 1, 2]])
def test_a_record_with_a_piece_missing_or_out_of_place_is_void(order):
    messages = list(split(b"x" * 300))
    assert joined(enumerate([*(messages[index] for index in order), b"next"])) == [b"next"]


def test_an_abandoned_record_is_forgotten():
    first, last = split(b"x" * 200)
    assert joined([(0, first), (pieces.ABANDONED_AFTER_OFFSETS, last)]) == [b"x" * 200]
    assert joined([(0, first), (pieces.ABANDONED_AFTER_OFFSETS + 1, last)]) == []


def test_a_sequencer_can_be_saved_between_any_two_pieces():
    records = sample_journal().records
    sequencer, numbered = Sequencer(), 0
    for message in enumerate(message for record in records for message in split(record)):
        numbered += sum(one.end - one.start for one in sequencer.read([message]))
        sequencer = Base.from_bytes(Base(sequencer).to_bytes()).sequencer
    whole = Player().read(enumerate(records)).sequencer
    assert (numbered, sequencer.served.id, sequencer.seen) == (whole.seq, whole.served.id, whole.seen)
    assert not sequencer.joiner.unfinished
