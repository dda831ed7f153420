"""`f3 publish` and `f3 release`: put features and models in the release queue, and work it."""

from collections import Counter
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from f3.cli.collecting import short_lived
from f3.cli.options import Json, Timeout, print_json, with_settings
from f3.cli.tables import plain

if TYPE_CHECKING:
    from f3.processor.releases.commands.status import NameStatus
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
    accept_cold: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Serve this feature at once, even if it lacks history; may be repeated."),
    ] = None,
    timeout: Timeout = 120,
    as_json: Json = False,
) -> None:
    """Release each feature and model on its own, and wait until the running workers serve them.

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
        accept_cold=accept_cold or (),
        on_verdict=show,
        on_slow_trial=lambda: typer.echo(SLOW_TRIAL, err=True),
    )
    counts = Counter(verdict.outcome for verdict in verdicts)
    if not as_json:
        typer.echo(", ".join(f"{count:,} {outcome}" for outcome, count in sorted(counts.items())))
    not_live = _await_workers(settings, verdicts, timeout)
    if as_json:
        shown_fields = {"name", "outcome", "version", "reason", "notes", "figures"}
        print_json(
            {
                "counts": counts,
                "verdicts": [verdict.model_dump(include=shown_fields) for verdict in verdicts],
                "not_live": [{"name": one.name, "state": one.state, "reason": one.reason} for one in not_live],
            }
        )
    else:
        for one in not_live[:MAX_PASSES_SHOWN]:
            typer.echo(plain(f"{one.state:<9} {one.name}: {one.reason}"))
        if len(not_live) > MAX_PASSES_SHOWN:
            typer.echo(f"and {len(not_live) - MAX_PASSES_SHOWN:,} more; see f3 status")
    raise typer.Exit(0 if all(verdict.ok for verdict in verdicts) else 1)


def _await_workers(settings: "Settings", verdicts: list["Verdict"], timeout: float) -> list["NameStatus"]:
    """Returns the status of those that passed and are still not simply live."""
    from f3.processor.releases.commands.workers import NotSwitched, await_release

    passed = [verdict for verdict in verdicts if verdict.ok]
    try:
        if not await_release(settings, {f"{verdict.name}@{verdict.version}" for verdict in passed}, timeout):
            return []
    except NotSwitched as error:
        typer.echo(plain(f"f3: {error}"), err=True)
    from f3.processor.releases.commands.status import read_status

    names = read_status(settings).names
    found = (names[verdict.name] for verdict in passed if verdict.name in names)
    return [one for one in found if one.state != "live" or one.reason]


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
