import os
import subprocess
import sys

import orjson
import pytest

from f3.processor.journal.base import Base
from f3.processor.journal.records import Corrupt
from tests.processor.journal.fuzz import sound
from tests.support.processes import ROOT


@pytest.mark.slow
def test_no_damage_to_a_record_a_snapshot_or_the_base_crashes_a_worker_or_reaches_outside_an_array():
    command = [sys.executable, "-m", "tests.processor.journal.fuzz", "300"]
    env = os.environ | {"NUMBA_BOUNDSCHECK": "1"}
    run = subprocess.run(command, env=env, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert run.returncode == 0, run.stderr
    outcomes = orjson.loads(run.stdout)
    assert "crashed" not in outcomes, run.stderr
    reached = ("record skipped", "record taken", "snapshot refused", "snapshot taken", "base refused", "base taken")
    assert all(outcomes[outcome] > 5 for outcome in reached)


def test_a_base_whose_orders_would_index_buckets_is_refused():
    base = Base.from_bytes(sound()[-1])
    base.survivors["orders"].seq[5] = -7
    with pytest.raises(Corrupt, match="out of order"):
        Base.from_bytes(base.to_bytes())
