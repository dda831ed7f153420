"""Makes a Feast repository, with 100 stored values for each user and ad. Arguments: Redis's port, and a folder."""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from feast import Entity, FeatureService, FeatureStore, FeatureView, Field, FileSource, ValueType
from feast.types import Float32, String

CONFIG = """\
project: ads
registry:
  path: registry.db
  cache_ttl_seconds: 0
provider: local
entity_key_serialization_version: 3
online_store:
  type: redis
  connection_string: 127.0.0.1:{port}
"""

if __name__ == "__main__":
    folder = Path(sys.argv[2])
    (folder / "feature_store.yaml").write_text(CONFIG.format(port=sys.argv[1]))
    store, asked = FeatureStore(str(folder)), pd.read_parquet(folder / "asked.parquet")
    views, rows = [], {}
    for name in ("user", "ad"):
        key, columns = f"{name}_id", [f"{name}_{number}" for number in range(100)]
        schema = [Field(name=key, dtype=String), *(Field(name=column, dtype=Float32) for column in columns)]
        entity, source = Entity(name=key, value_type=ValueType.STRING), str(folder / "asked.parquet")
        source = FileSource(name=name, path=source, timestamp_field="at")
        views.append(FeatureView(name=name, entities=[entity], schema=schema, source=source))
        store.apply([entity, views[-1]])
        keys = asked[key].unique()
        values = pd.DataFrame(np.random.default_rng(0).random((len(keys), 100), np.float32), columns=columns)
        rows[name] = values.assign(**{key: keys, "at": pd.Timestamp.now("UTC")})
    store.apply(FeatureService(name="ranker", features=views))
    for name, frame in rows.items():
        store.write_to_online_store(name, frame)
