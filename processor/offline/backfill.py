"""From files of events to a file of vectors: for the events themselves, or for labelled rows."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from f3.artifacts.errors import F3Error
from f3.processor.offline.history import SortedEvents
from f3.processor.offline.job import Job
from f3.processor.offline.labels import Labels
from f3.processor.offline.readers.files import data_files
from f3.processor.offline.writers.output import check_output, write_rows
from f3.processor.offline.writers.vector_rows import VectorRows
from f3.processor.progress_callback import Advance
from f3.processor.task.replay import Replay


@dataclass(frozen=True, slots=True)
class Listener:
    stage: Callable[[str, int], Advance]  # Told what starts, and how much of it there is.
    warn: Callable[[str], None]  # Told before any computing. It may raise to stop the run.


@dataclass(frozen=True, slots=True)
class Summary:
    events: int
    duplicates: int
    rows: int
    features: int
    matched: int | None = None  # How many labelled rows are triggering events.


def backfill(
    job: Job,
    events: Mapping[str, list[Path]],
    output: Path,
    listener: Listener,
    labels_path: Path | None = None,
    renames: Mapping[str, str] = {},
) -> Summary:
    """With labels, writes a row for each of them, with its features as of its event or its time.

    Raises F3Error, and then leaves the output as it was.
    """
    if not job.layout.names:
        raise F3Error(f"model {job.model.name!r} has no features; add the files that define them")
    given = [*(path for paths in events.values() for path in paths), *filter(None, [labels_path])]
    inputs = [file.path for file in data_files(given)]
    check_output(output, inputs)
    reading = listener.stage("Reading", sum(path.stat().st_size for path in inputs))
    labels = None if labels_path is None else Labels(job, labels_path, renames, reading)
    try:
        with ExitStack() as stack:
            # Beside the output, as the system's temporary folder is often held in memory.
            histories = {
                topic: stack.enter_context(SortedEvents(job.feature_set.sources[topic], output.parent))
                for topic in events
            }
            for topic, history in histories.items():
                history.add_files(events[topic], reading)
            labelled = labels.placed(histories.get(job.model.on)) if labels else None
            of_events = [warning for history in histories.values() for warning in history.warnings]
            for warning in (*job.warnings, *of_events, *(labels.warnings if labels else ())):
                listener.warn(warning)
            if labels is None:
                rows, replay = VectorRows(job, histories[job.model.on]), Replay(job.feature_set, histories)
            else:
                # A row was labelled because it did trigger, and seldom has the fields that said so.
                feature_set = replace(
                    job.feature_set, models={job.model.name: job.model.model_copy(update={"where": None})}
                )
                rows, replay = VectorRows(job, labels, labels.columns_for), Replay(feature_set, histories, labelled)
            count = sum(history.rows for history in histories.values())
            computing = listener.stage("Computing", count + (labels.rows if labels else 0))
            width = len(job.layout.names)
            written = write_rows(output, rows.schema, width, rows.tables(replay, output.parent, computing))
    except OSError as error:
        raise F3Error(f"cannot write in {output.parent}: {error}; free some space or choose another folder") from None
    return Summary(count, replay.duplicates, written, width, len(labelled.matched) if labelled else None)
