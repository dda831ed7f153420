"""`f3 send`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from f3.cli.options import Json, NewTopic, print_json, with_settings
from f3.cli.progress import progress_bars, warn
from f3.cli.tables import counted

if TYPE_CHECKING:
    from f3.processor.settings import Settings


@with_settings
def send(
    settings: "Settings",
    files: Annotated[list[Path], typer.Argument(help="Parquet, CSV or JSON Lines files, or folders of them.")],
    topic: NewTopic,
    key: Annotated[str | None, typer.Option(help="The field to key messages by, which picks their partition.")] = None,
    partitions: Annotated[int, typer.Option(min=1, help="How many a new topic gets.")] = 1,
    rate: Annotated[float | None, typer.Option(min=0.001, help="At most so many events a second.")] = None,
    as_json: Json = False,
) -> None:
    """Replay files into a topic, one JSON message a row, in file order."""
    from f3.processor.offline.readers.files import data_files
    from f3.processor.offline.sending import Sender

    paths = data_files(files)
    sender = Sender(settings, topic, partitions, rate)
    warnings = []
    with progress_bars() as stage:
        advance = stage("Sending", sum(path.stat().st_size for path in paths))
        for path in paths:
            for warning in sender.send_file(path, key, advance):
                warn(warning)
                warnings.append(warning)
    if as_json:
        print_json({"topic": topic, "sent": sender.sent, "warnings": warnings})
    else:
        print(f"Sent {counted(sender.sent, 'event')} to {topic}.")
