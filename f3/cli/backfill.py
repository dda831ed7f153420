"""`f3 backfill` and `f3 training-set`."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from f3.artifacts.errors import F3Error
from f3.cli.options import Json, print_json, with_settings
from f3.cli.progress import progress_bars, warn
from f3.cli.tables import counted

if TYPE_CHECKING:
    from f3.processor.offline.job import Job
    from f3.processor.settings import Settings

Paths = Annotated[
    list[Path] | None,
    typer.Argument(help="Python files of features, or folders. With none, the model is a published one."),
]
Events = Annotated[
    list[str],
    typer.Option(metavar="[TOPIC=]FILE", help="Parquet, CSV or JSON Lines, or a folder. Repeat it for each topic."),
]
ModelName = Annotated[
    str | None, typer.Option(help="Needed unless the files define only one. NAME@3 is a published version.")
]
Output = Annotated[Path, typer.Option("--output", "-o", help="A .parquet, .csv or .jsonl file; replaced when done.")]
Strict = Annotated[bool, typer.Option("--strict", help="Fail, and write nothing, on any bad row or value.")]


@with_settings
def backfill(
    settings: "Settings",
    events: Events,
    output: Output,
    paths: Paths = None,
    model: ModelName = None,
    strict: Strict = False,
    as_json: Json = False,
) -> None:
    """Compute from files the vectors that a worker would serve."""
    job = _job(settings, paths, model)
    _run(job, job.files_by_topic(events, job.feature_set.sources), output, strict, as_json)


@with_settings
def training_set(
    settings: "Settings",
    labels: Annotated[
        Path, typer.Option(help="A file of rows with labels, and an id or keys and a time. All columns are kept.")
    ],
    output: Output,
    paths: Paths = None,
    events: Events = [],  # noqa: B006
    model: ModelName = None,
    column: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FIELD=COLUMN", help="Where the labels have the id, the time or a field, if under another name."
        ),
    ] = None,
    strict: Strict = False,
    as_json: Json = False,
) -> None:
    """Add to each labelled row its features: its own event's vector, or else from the events strictly before it."""
    renames = {}
    for pair in column or []:
        field, equals, name = pair.partition("=")
        if not (field and equals and name):
            raise F3Error(f"--column {pair!r} names no column; write it like --column user.id=user_id")
        renames[field] = name
    job = _job(settings, paths, model)
    _run(job, job.files_by_topic(events, job.remembered_topics()), output, strict, as_json, labels, renames)


def _job(settings: "Settings", paths: list[Path] | None, model: str | None) -> "Job":
    from f3.artifacts.dsl.loading import load
    from f3.processor.offline.job import local_job, published_job

    if paths:
        if model and "@" in model:
            raise F3Error(f"{model} is a published version; leave out the Python files, or the @")
        return local_job(load(paths), model)
    if model is None:
        raise F3Error("name the Python files that define the model, or a published one with --model")
    from f3.processor.catalogue.follower import read_catalogue

    return published_job(read_catalogue(settings), model)


def _run(
    job: "Job",
    events: dict[str, list[Path]],
    output: Path,
    strict: bool,
    as_json: bool,
    labels: Path | None = None,
    renames: dict[str, str] | None = None,
) -> None:
    from f3.processor.offline import backfill as offline

    warnings = []

    def note(warning: str) -> None:
        if strict:
            raise F3Error(f"{warning}; fix that, or leave out --strict")
        warn(warning)
        warnings.append(warning)

    with progress_bars() as stage:
        summary = offline.backfill(job, events, output, offline.Listener(stage, note), labels, renames or {})
    if as_json:
        counts = {name: count for name, count in asdict(summary).items() if count is not None}
        print_json({"output": str(output), **counts, "warnings": warnings})
        return
    dropped = f", counting {counted(summary.duplicates, 'duplicate')}" if summary.duplicates else ""
    print(
        f"Wrote {counted(summary.rows, 'row')} of {counted(summary.features, 'feature')} to {output}, "
        f"from {counted(summary.events, 'event')}{dropped}."
    )
    if summary.matched:
        print(f"Matched {counted(summary.matched, 'labelled row')} to the events that triggered them.")
