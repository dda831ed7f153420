import numpy as np
import pyarrow as pa

from f3.processor.offline.writers import stacking


def test_pieces_of_any_height_and_order_come_out_as_the_same_rows_in_fewer_tables(monkeypatch):
    monkeypatch.setattr(stacking, "STACK_VALUES", 1)
    rng = np.random.default_rng(1)
    ends = np.cumsum(rng.choice([0, 1, 19, 700, 2_000, 5_000], 200, p=[0.1, 0.1, 0.5, 0.2, 0.05, 0.05]))
    values = rng.random((ends[-1], 3), np.float32)
    pieces = [
        (pa.table({"row": rows}), np.array(values[rows], order=rng.choice(["C", "F"])))
        for rows in np.split(np.arange(len(values)), ends)
    ]
    stacks = list(stacking.stacked(pieces, len(values)))
    assert len(stacks) < 50
    assert np.concatenate([rows["row"] for rows, _ in stacks]).tolist() == list(range(len(values)))
    np.testing.assert_array_equal(np.vstack([np.column_stack(columns) for _, columns in stacks]), values)
