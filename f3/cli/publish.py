"""`f3 publish` and `f3 release`: put features and models in the release queue, and work it."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from f3.cli.collecting import short_lived
from f3.cli.options import Json, print_json, with_settings
from f3.cli.tables import plain

if TYPE_CHECKING:
    from f3.processor.releases.records import Verdict
    from f3.processor.settings import Settings

MAX_PASSES_SHOWN = 20
SLOW_TRIAL = "f3: still trying features on recent events; the first trial on a machine compiles kernels"


@with_settings
@short_lived
def publish(
    settings: "Settings",
    paths: Annotated[list[Path], typer.Argument(help="Python files of features and models, or folders of them.")],
    upgrade: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Move these files' models to this feature's live version; may be repeated."),
    ] = None,
    revert: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Release this although it repeats an older version; may be repeated."),
    ] = None,
    accept_shift: Annotated[
        str | None,
        typer.Option(metavar="REASON", help="Release changes that fail the shadow run, and record this reason."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Release each feature and model on its own, and wait for the verdicts.

    Exits with 1 if any was rejected or has to wait. Needs nothing else running but Kafka.
    """
    from f3.artifacts.dsl.loading import load
    from f3.processor.releases.commands import publishing

    shown: Counter[str] = Counter()

    def show(verdict: "Verdict") -> None:
        routine = verdict.outcome == "checking" or (verdict.ok and not verdict.notes)
        shown[verdict.outcome] += routine
        if as_json or (routine and (verdict.outcome == "unchanged" or shown[verdict.outcome] > MAX_PASSES_SHOWN)):
            return
        for line in _lines(verdict):
            if shown[line] < 1 or not line.startswith(" "):  # A note on a source comes with each of its features.
                typer.echo(plain(line))
            shown[line] += 1

    verdicts = publishing.publish(
        settings,
        load(paths),
        upgrade=upgrade or (),
        revert=revert or (),
        accept_shift=accept_shift,
        on_verdict=show,
        on_slow_trial=lambda: typer.echo(SLOW_TRIAL, err=True),
    )
    counts = Counter(verdict.outcome for verdict in verdicts)
    if as_json:
        shown_fields = {"name", "outcome", "version", "reason", "notes", "figures"}
        print_json({"counts": counts, "verdicts": [verdict.model_dump(include=shown_fields) for verdict in verdicts]})
    else:
        typer.echo(", ".join(f"{count:,} {outcome}" for outcome, count in sorted(counts.items())))
    raise typer.Exit(0 if all(verdict.ok for verdict in verdicts) else 1)


def _lines(verdict: "Verdict") -> list[str]:
    label = f"{verdict.name}@{verdict.version}" if verdict.ok else verdict.name
    stays = f" (version {verdict.version} stays live)" if verdict.version and verdict.outcome == "rejected" else ""
    lines = [f"{verdict.outcome:<9} {label}{stays}" + (f": {verdict.reason}" if verdict.reason else "")]
    for figures in verdict.figures if verdict.ok else ():
        if not figures.complaints:
            lines.append(
                f"{'':<9} {figures.feature}, as {figures.model} reads it, over {figures.rows:,} rows: "
                f"movement {figures.movement:.3f}, distance {figures.distance:.3f}"
            )
    return lines + [f"{'':<9} {note}" for note in verdict.notes]


@with_settings
def release(
    settings: "Settings",
    metrics_port: Annotated[
        int | None, typer.Option(min=0, max=65535, envvar="F3_METRICS_PORT", help="Serve /metrics, /live and /ready.")
    ] = None,
    metrics_host: Annotated[str, typer.Option(envvar="F3_METRICS_HOST", help="The address to serve on.")] = "127.0.0.1",
) -> None:
    """Work the release queue as a service, which makes publishing quick.

    Start several for failover: one works at a time.
    """
    import signal
    from threading import Event

    from f3.processor.monitoring import serve_metrics, start_logging
    from f3.processor.releases.commands.service import serve

    start_logging()
    stop, ready = Event(), Event()
    if metrics_port is not None:
        serve_metrics(metrics_host, metrics_port, lambda: not stop.is_set(), ready.is_set)
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: stop.set())
    serve(settings, stop, ready)
