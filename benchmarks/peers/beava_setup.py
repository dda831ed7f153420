"""Gives a running beava the six aggregates of each ads-200 group, and the events. Arguments: its URL, and a folder."""

import sys
from pathlib import Path

import beava as bv
import pyarrow.parquet as pq

WINDOWS = ("5m", "1h", "1d", "3d", "7d")


@bv.event
class Ad:
    user_id: str
    ad_id: str
    type: str
    device: str
    price: float
    dwell_ms: float


def aggregates():
    found = {}
    for segment, within in enumerate((None, bv.col("device") == "ios")):
        shown, clicked = (bv.col("type") == kind for kind in ("impression", "click"))
        if within is not None:
            shown, clicked = shown & within, clicked & within
        for window in WINDOWS:
            measures = {
                "impressions": bv.count(window=window, where=shown),
                "clicks": bv.count(window=window, where=clicked),
                "spend": bv.sum("price", window=window, where=clicked),
                "dwell_mean": bv.mean("dwell_ms", window=window, where=within),
                "dwell_std": bv.std("dwell_ms", window=window, where=within),
                "price_max": bv.max("price", window=window, where=within),
            }
            found |= {f"s{segment}_{window}_{name}": measure for name, measure in measures.items()}
    return found


@bv.table(key="user_id")
def user(events: Ad):
    return events.group_by("user_id").agg(**{f"user_{name}": one for name, one in aggregates().items()})


@bv.table(key="ad_id")
def ad(events: Ad):
    return events.group_by("ad_id").agg(**{f"ad_{name}": one for name, one in aggregates().items()})


if __name__ == "__main__":
    app = bv.App(url=sys.argv[1])
    app.register(Ad, user, ad)
    columns = ["user_id", "ad_id", "type", "device", "price", "dwell_ms"]
    for event in pq.read_table(Path(sys.argv[2]) / "events.parquet", columns=columns).to_pylist():
        app.push("Ad", event | {"dwell_ms": float(event["dwell_ms"] or 0)})
