"""`f3 rollback` and `f3 retire`: take a release back, without the queue."""

from typing import TYPE_CHECKING, Annotated

import typer

from f3.cli.collecting import short_lived
from f3.cli.options import Json, Timeout, print_json, with_settings
from f3.cli.tables import plain

if TYPE_CHECKING:
    from f3.processor.releases.commands.rollbacks import Change
    from f3.processor.settings import Settings

Name = Annotated[str, typer.Argument(help="A feature or model.")]


@with_settings
@short_lived
def rollback(
    settings: "Settings",
    name: Name,
    to: Annotated[int | None, typer.Option(min=1, help="The version to restore; by default, the one before.")] = None,
    accept_cold: Annotated[
        bool, typer.Option("--accept-cold", help="Serve the feature at once, even if it is null for want of history.")
    ] = False,
    timeout: Timeout = 120,
    as_json: Json = False,
) -> None:
    """Make an earlier version live again at once, and wait until the workers serve it.

    Models that had moved on from that version of a feature move back with it.
    """
    from f3.processor.releases.commands import rollbacks

    change = rollbacks.rollback(settings, name, to, accept_cold)
    restored, *moved = change.artifacts
    restores = restored.release.restores if restored.release else None
    lines = [f"{restored.label} is live, and repeats version {restores}"]
    lines += [f"{model.label} reads it again" for model in moved]
    for model in change.unmoved:
        lines.append(f"{model} keeps the version that it pins; to move it, publish it with --upgrade {name}")
    about: dict[str, object] = {
        "restores": restores,
        "moved": [model.name for model in moved],
        "unmoved": change.unmoved,
    }
    _report(settings, name, change, lines, about if as_json else None, timeout)


@with_settings
@short_lived
def retire(settings: "Settings", name: Name, timeout: Timeout = 120, as_json: Json = False) -> None:
    """Stop serving a model, or a feature that no model lists. Also clears a name that waits or was rejected."""
    from f3.processor.releases.commands import rollbacks

    change = rollbacks.retire(settings, name)
    line = f"{name} is retired; f3 rollback {name} brings it back" if change.artifacts else f"{name} is cleared"
    _report(settings, name, change, [line], {} if as_json else None, timeout)


def _report(
    settings: "Settings", name: str, change: "Change", lines: list[str], json: dict[str, object] | None, timeout: float
) -> None:
    from f3.processor.releases.commands.workers import await_switch

    if change.withdrawn:
        lines.append(f"queued publishes of it that were withdrawn: {change.withdrawn}")
    for line in lines if json is None else ():
        typer.echo(plain(line))
    labels = [artifact.label for artifact in change.artifacts]
    reports = await_switch(settings, change.offset, timeout, labels)
    workers = [report.worker for report in reports]
    cold = {label: report.cold[label] for report in reports for label in labels if label in report.cold}
    if json is not None:
        version = change.artifacts[0].version if change.artifacts else None
        outcome = {"withdrawn": change.withdrawn, "workers": workers, "cold": cold}
        print_json({"name": name, "version": version, **json, **outcome})
    elif cold:
        for label, reason in cold.items():
            typer.echo(plain(f"{label} lacks history: {reason}"))
    elif change.artifacts:
        typer.echo(f"workers that have switched: {len(workers)}" if workers else "no worker is running")
