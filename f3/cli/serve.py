"""`f3 serve`."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from f3.cli.options import with_settings

if TYPE_CHECKING:
    from f3.processor.settings import Settings


@with_settings
def serve(
    settings: "Settings",
    models: Annotated[list[str] | None, typer.Argument(metavar="[MODEL]...", help="All of them by default.")] = None,
    port: Annotated[int, typer.Option(envvar="F3_SERVE_PORT", min=0, max=65535, help="0 takes a free one.")] = 8080,
    host: Annotated[
        str, typer.Option(envvar="F3_SERVE_HOST", help="Any but loopback needs F3_SERVE_TOKEN, or --open.")
    ] = "127.0.0.1",
    is_open: Annotated[
        bool, typer.Option("--open", envvar="F3_SERVE_OPEN", help="Let anyone who can reach it ask, with no token.")
    ] = False,
    tls_cert: Annotated[Path | None, typer.Option(envvar="F3_SERVE_TLS_CERT", help="A PEM certificate chain.")] = None,
    tls_key: Annotated[Path | None, typer.Option(envvar="F3_SERVE_TLS_KEY", help="Its private key.")] = None,
    max_lag: Annotated[
        str, typer.Option(envvar="F3_SERVE_MAX_LAG", metavar="DURATION", help="Further behind, /ready fails.")
    ] = "30s",
    log: Annotated[
        bool, typer.Option("--log", envvar="F3_SERVE_LOG", help="Write each answer to its model's vector topic.")
    ] = False,
    shards: Annotated[
        str | None,
        typer.Option(envvar="F3_SERVE_SHARDS", help="If workers have F3_SHARD_KEY, hold only these, like 0-3,8."),
    ] = None,
    state_dir: Annotated[
        Path, typer.Option(envvar="F3_STATE_DIR", help="For snapshots, which only speed up restarts.")
    ] = Path(".f3"),
) -> None:
    """Answer requests for features over HTTP. Start more servers to scale; SIGTERM drains one."""
    from f3.artifacts.durations import SECOND_US, parse_duration
    from f3.processor.monitoring import start_logging
    from f3.processor.serving.app import Guards
    from f3.processor.serving.server import Endpoint, Server, run_as_process
    from f3.processor.serving.sharding import parse_shards

    start_logging()
    max_lag_us = parse_duration(f"{max_lag}s" if max_lag.isdecimal() else max_lag)
    # The token has no flag, since any user of a machine can read a command line.
    guards = Guards(max_lag_us / SECOND_US, os.environ.get("F3_SERVE_TOKEN") or None, is_open)
    endpoint, held = Endpoint(host, port, tls_cert, tls_key), () if shards is None else parse_shards(shards)
    run_as_process(Server(settings, models or (), endpoint, guards, shards=held, state_dir=state_dir, logs_answers=log))
