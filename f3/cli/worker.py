"""`f3 worker` and `f3 load`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from f3.cli.options import Json, print_json, with_settings
from f3.cli.progress import progress_bars, warn

if TYPE_CHECKING:
    from f3.processor.settings import Settings


@with_settings
def worker(
    settings: "Settings",
    state_dir: Annotated[
        Path,
        typer.Option(envvar="F3_STATE_DIR", help="For snapshots, which only speed up restarts. Workers can share it."),
    ] = Path(".f3"),
    metrics_port: Annotated[
        int | None,
        typer.Option(
            envvar="F3_METRICS_PORT",
            min=0,
            max=65535,
            help="For /metrics, /live and /ready; a free one from 9464 by default.",
        ),
    ] = None,
    metrics_host: Annotated[
        str, typer.Option(envvar="F3_METRICS_HOST", help="The address that they listen on.")
    ] = "127.0.0.1",
    shard_key: Annotated[
        str | None,
        typer.Option(help="Spread the state of keys that include this field over the workers. Also F3_SHARD_KEY."),
    ] = None,
    skip_missing_events: Annotated[
        bool, typer.Option("--skip-missing-events", help="Go on if a source has deleted events that were never read.")
    ] = False,
) -> None:
    """Serve every published model. Start more workers to scale; SIGTERM drains one."""
    from f3.processor.monitoring import start_logging
    from f3.processor.worker.process import run_worker

    start_logging()
    flags = {"shard_key": shard_key, "skip_missing_events": skip_missing_events}
    settings = settings.model_copy(update={name: value for name, value in flags.items() if value})
    run_worker(settings, state_dir, metrics_host, metrics_port)


@with_settings
def load(
    settings: "Settings",
    files: Annotated[list[Path], typer.Argument(help="Parquet, CSV or JSON Lines, or folders of them.")],
    topic: Annotated[str, typer.Option(help="The source that the events belong to.")],
    until: Annotated[str, typer.Option(metavar="TIME", help="ISO 8601. Kafka supplies the events from this time on.")],
    as_json: Json = False,
) -> None:
    """Fill history from files, without touching the topic or emitting vectors."""
    from f3.processor.offline.loading import load_history

    with progress_bars() as stage:
        loaded = load_history(settings, topic, files, until, stage, warn)
    if as_json:
        print_json(loaded._asdict())
    else:
        print(
            f"Loaded {loaded.events:,} events of {topic} from {loaded.first} until {loaded.until}, and left "
            f"{loaded.later:,} later ones to Kafka. Workers switch to them once they have read them."
        )
