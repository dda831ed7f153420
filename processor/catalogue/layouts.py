"""The topic that says what each vector's columns are."""

import zlib
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache

import orjson
from confluent_kafka import Producer
from pydantic import ValidationError

from f3.artifacts.catalogue.layout import Layout
from f3.artifacts.errors import F3Error, first_complaint
from f3.processor.kafka.reading import Follower
from f3.processor.kafka.topics import MissingTopic, Topics
from f3.processor.kafka.writing import write
from f3.processor.settings import Settings


def layout_record(layout: Layout) -> tuple[str, bytes]:
    """The key and the value. The key starts with the model, so that a reader need not parse the others'."""
    return f"{layout.model}/{layout.id}", layout.model_dump_json().encode()


def write_layouts(producer: Producer, settings: Settings, layouts: Iterable[Layout]) -> None:
    """Returns when the broker has them; only then may a vector name one. Writing one again is harmless."""
    write(producer, settings, Topics(settings).layouts, map(layout_record, layouts))


def parse_layout(value: bytes) -> Layout:
    """Raises F3Error for one that is malformed or in a newer format."""
    try:
        content = orjson.loads(value)
        version = content.get("format_version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > 1:
            raise F3Error(f"a layout is in format {version}, which is newer than this f3; upgrade f3")
        return Layout.model_validate(content)
    except ValidationError as error:
        raise F3Error(f"a layout is malformed: {first_complaint(error)}") from None
    except orjson.JSONDecodeError as error:
        raise F3Error(f"a layout is malformed: {error}") from None


class Layouts:
    """One model's layouts by id. Reads the topic only when asked for one that it has not seen."""

    def __init__(self, settings: Settings, model: str) -> None:
        self._settings = settings
        self._model = model
        self._position: int | None = None
        # Compressed, as a wide model that follows every release has thousands of large, repetitive ones.
        self._stored: dict[bytes, bytes] = {}
        self._parse = lru_cache(maxsize=16)(lambda key: parse_layout(zlib.decompress(self._stored[key])))

    def get(self, layout_id: int) -> Layout | None:
        """None if the topic has no such layout. Raises F3Error if it cannot be read."""
        key = f"{self._model}/{layout_id}".encode()
        if key not in self._stored:
            self._catch_up()
        return self._parse(key) if key in self._stored else None

    def any_has(self, column: str) -> bool:
        """Whether the model has ever had this column. Raises F3Error if the topic cannot be read."""
        self._catch_up()
        likely = (key for key, stored in self._stored.items() if column.encode() in zlib.decompress(stored))
        return any(column in self._parse(key).names for key in likely)

    def _catch_up(self) -> None:
        prefix, topic = f"{self._model}/".encode(), Topics(self._settings).layouts
        with suppress(MissingTopic), Follower(self._settings, topic, self._position) as follower:
            for record in follower.catch_up():
                key, value = record.key(), record.value()
                if key and value and key.startswith(prefix):
                    self._stored[key] = zlib.compress(value, level=1)
            self._position = follower.position
