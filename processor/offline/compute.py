"""`f3.compute`: a model's vectors from dataframes."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from f3.artifacts.dsl.definitions import Feature, Model
from f3.artifacts.dsl.loading import compile_all
from f3.artifacts.errors import F3Error
from f3.processor.codecs.events.parsing import paths_read
from f3.processor.offline.history import SortedEvents
from f3.processor.offline.job import local_job
from f3.processor.offline.readers.frames import frame_chunks
from f3.processor.offline.writers.vector_rows import VectorRows
from f3.processor.task.replay import Replay


def compute(model: Model, events: Any, features: Iterable[Feature] = ()) -> pa.Table:
    """The vectors that a worker would serve for these events, as `f3 backfill` writes them.

    `events` is an Arrow table or a pandas or Polars frame, or a dict of them by topic. `features` supplies
    those that the model lists by name, or all of them if it has no list. Raises F3Error for a bad model or
    a missing or unreadable column, and warns of rows that were skipped and values that became null.
    """
    if not isinstance(model, Model):
        raise F3Error('compute takes a model first, like f3.Model("ranker", features, on=source)')
    job = local_job(compile_all([*features, model]), model.name)
    if not job.layout.names:
        raise F3Error(f"model {model.name!r} has no features here; pass them as features=[...]")
    frames = events if isinstance(events, Mapping) else {job.model.on: events}
    if not frames.keys() & job.feature_set.sources.keys():
        raise F3Error(f"a dict of events goes by topic, like {{{job.model.on!r}: dataframe}}")
    # One dict may serve several models, so it may hold topics that this one does not read.
    job.check_topics(frames.keys() & job.feature_set.sources.keys(), job.feature_set.sources, "{{{!r}: dataframe}}")
    histories = {topic: SortedEvents(spec) for topic, spec in job.feature_set.sources.items()}
    for topic, history in histories.items():
        history.add_chunks(f"the data for {topic!r}", frame_chunks(frames[topic], paths_read(history.spec)))
    for warning in (*job.warnings, *(line for history in histories.values() for line in history.warnings)):
        warnings.warn(warning, stacklevel=2)
    rows = VectorRows(job, histories[job.model.on])
    return pa.concat_tables(list(rows.tables(Replay(job.feature_set, histories), None)) or [rows.schema.empty_table()])
