from datetime import datetime

import pytest

import f3
from f3.artifacts.errors import InvalidArtifact
from f3.artifacts.graph.schema import SourceSpec


def spec(**settings):
    return f3.Source("t", time="ts", fields={"x": int}, **settings)._spec


@pytest.mark.parametrize("since", ["1970-01-02", "1970-01-02T01:00+01:00", datetime(1970, 1, 2)])
def test_since_is_a_time_in_utc_unless_it_has_a_zone(since):
    assert SourceSpec.model_validate_json(spec(since=since).model_dump_json()).since_us == 86_400_000_000


def test_a_source_without_since_is_stored_without_it():
    assert "since" not in spec().model_dump_json()


def test_since_may_be_left_out_of_a_declaration_but_not_contradicted():
    dated = spec(since="1970-01-01")
    assert dated.merged_with(spec()) is dated
    assert spec().merged_with(dated) == dated
    with pytest.raises(InvalidArtifact, match=r"since='1970-01-01T00:00:00.00:00', not '2025-03-01"):
        dated.merged_with(spec(since="2025-03-01"))
