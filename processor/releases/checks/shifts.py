"""How far a feature's values move between two versions, on the same rows."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

MIN_ROWS = 200
MIN_TELLING_VALUES = 30  # Neither null nor zero: two sums over no purchases agree in any currency.
MAX_NULL_RATE_CHANGE = 0.02
MAX_MOVEMENT = 0.1
MAX_DISTANCE = 0.1
# To the distance, a value that moves by less than this share stays put, or any nudge to a common value would count.
NUDGE = 0.02

Values = NDArray[np.float64]


def measure(before: NDArray[np.float32], after: NDArray[np.float32]) -> dict[str, Any]:
    """Fields of Figures. Of several columns, the null rate and means pool them all, and the rest take the worst."""
    old, new = before.astype(np.float64), after.astype(np.float64)
    rows = len(old)
    if rows < MIN_ROWS:
        return {"rows": rows, "complaints": [f"too little data: {rows:,} recent rows, of the {MIN_ROWS} needed"]}
    null_rate = (float(np.isnan(old).mean()), float(np.isnan(new).mean()))
    mean = (_mean(old), _mean(new))
    movement = max(map(_movement, old.T, new.T))
    distance = max(map(_distance, old.T, new.T))
    complaints = []
    if (telling := int(((np.abs(old) > 0) | (np.abs(new) > 0)).sum())) < MIN_TELLING_VALUES:
        complaints.append(
            f"too little data: {telling} values are neither null nor 0, of the {MIN_TELLING_VALUES} needed"
        )
    if np.abs(np.isnan(old).mean(axis=0) - np.isnan(new).mean(axis=0)).max() > MAX_NULL_RATE_CHANGE:
        complaints.append(f"its null rate goes from {null_rate[0]:.1%} to {null_rate[1]:.1%}")
    if movement > MAX_MOVEMENT or distance > MAX_DISTANCE:
        complaints.append(
            f"over {rows:,} rows its mean goes from {mean[0]:.4g} to {mean[1]:.4g}, "
            f"values move by {movement:.3g} times their spread (limit {MAX_MOVEMENT}), "
            f"and the distributions lie {distance:.2f} apart (limit {MAX_DISTANCE})"
        )
    figures = {"null_rate": null_rate, "mean": mean, "movement": movement, "distance": distance}
    return {"rows": rows, "complaints": complaints, **figures}


def _mean(values: Values) -> float | None:
    present = values[~np.isnan(values)]
    return float(present.mean()) if present.size else None


def _movement(old: Values, new: Values) -> float:
    """Row by row, so it also sees what leaves the distribution alone, such as another key or hash."""
    both = ~(np.isnan(old) | np.isnan(new))
    old, new = old[both], new[both]
    moved = float(np.abs(new - old).mean()) if old.size else 0.0
    if not moved:
        return 0.0
    spread = float(np.abs(old - np.median(old)).mean())
    return moved / (spread or abs(float(old[0])) or moved)  # A constant is its own yardstick.


def _distance(old: Values, new: Values) -> float:
    """Kolmogorov-Smirnov. It sees a shift in the bulk when outliers make up most of the spread."""
    new = np.where(np.abs(new - old) <= NUDGE * np.abs(old), old, new)
    old, new = np.sort(old[~np.isnan(old)]), np.sort(new[~np.isnan(new)])
    if not old.size or not new.size:
        return 0.0
    points = np.concatenate([old, new])
    below = [np.searchsorted(side, points, "right") / side.size for side in (old, new)]
    return float(np.abs(below[0] - below[1]).max())
