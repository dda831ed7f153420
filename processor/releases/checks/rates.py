"""How many events a source brings in a second of event time, from its topic's offsets and a few of its messages."""

import time
from collections.abc import Iterable
from threading import Semaphore, Thread

import numpy as np
from confluent_kafka.admin import OffsetSpec

from f3.artifacts.durations import HOUR_US, SECOND_US
from f3.artifacts.errors import F3Error
from f3.artifacts.graph.schema import TIME, SourceSpec
from f3.processor.clock import now_ms
from f3.processor.codecs.decoder import Decoder
from f3.processor.codecs.registry import Registry
from f3.processor.kafka import clients
from f3.processor.kafka.offsets import find_offsets
from f3.processor.releases.checks.samples import offset_ranges, read_ranges
from f3.processor.settings import Settings

MEASURED_OVER_MS = 24 * 3_600_000  # Traffic has a daily cycle.
SHORTEST_SPAN_US = HOUR_US  # A burst in a young topic says little about its rate.
MESSAGES_AT_EACH_END = 9  # Their median is proof against a few wild clocks.
KEPT_SECONDS = 60.0
PATIENCE_SECONDS = 2.0
TOPICS_AT_ONCE = 8


class EventRates:
    """One thread asks for measurements, and any may read `known`."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.known: dict[str, float] = {}  # Events a second, by topic.
        self._stale_at: dict[str, float] = {}
        self._threads: dict[str, Thread] = {}
        self._turns = Semaphore(TOPICS_AT_ONCE)

    def measure(self, needed: Iterable[SourceSpec], others: Iterable[SourceSpec] = ()) -> None:
        """Waits for the needed rates, but only a moment for the others: a sick topic must hold up no other's release.

        A topic that cannot be read keeps the rate that it had, if any.
        """
        awaited, deadline = self._start(needed), time.monotonic() + PATIENCE_SECONDS
        for thread in self._start(others):
            thread.join(max(0.0, deadline - time.monotonic()))
        for thread in awaited:
            thread.join()

    def _start(self, sources: Iterable[SourceSpec]) -> list[Thread]:
        streams = {spec.topic: spec for spec in sources if spec.key is None and not spec.is_request}
        for topic, spec in streams.items():
            is_running = topic in self._threads and self._threads[topic].is_alive()
            if not is_running and time.monotonic() >= self._stale_at.get(topic, 0.0):
                self._threads[topic] = Thread(target=self._measure, args=(spec,), name="f3-rates", daemon=True)
                self._threads[topic].start()
        return [self._threads[topic] for topic in streams]

    def _measure(self, spec: SourceSpec) -> None:
        with self._turns:
            try:
                self.known[spec.topic] = _rate(self._settings, spec)
            except F3Error:
                self._stale_at[spec.topic] = time.monotonic() + KEPT_SECONDS
            else:  # An empty topic may be filled at any moment.
                self._stale_at[spec.topic] = time.monotonic() + (KEPT_SECONDS if self.known[spec.topic] else 0)


def _rate(settings: Settings, spec: SourceSpec) -> float:
    """Over what was written in the last day, or else over all of the topic."""
    admin = clients.admin(settings)
    ranges = {
        partition: offsets for partition, offsets in offset_ranges(admin, settings, spec.topic).items() if offsets
    }
    if not ranges:
        return 0.0
    if not settings.embedded:  # It cannot find an offset by time.
        starts = find_offsets(
            admin, settings, spec.topic, ranges, OffsetSpec.for_timestamp(now_ms() - MEASURED_OVER_MS)
        )
        ranges = {p: range(starts[p], span.stop) for p, span in ranges.items() if starts.get(p, -1) in span} or ranges
    first = _median_times(settings, spec, {p: offsets[:MESSAGES_AT_EACH_END] for p, offsets in ranges.items()})
    last = _median_times(settings, spec, {p: offsets[-MESSAGES_AT_EACH_END:] for p, offsets in ranges.items()})
    timed = first.keys() & last.keys()
    return sum(len(ranges[p]) * SECOND_US / max(abs(last[p] - first[p]), SHORTEST_SPAN_US) for p in timed)


def _median_times(settings: Settings, spec: SourceSpec, ranges: dict[int, range]) -> dict[int, float]:
    messages = read_ranges(settings, spec.topic, ranges)
    decoded = Decoder(spec, Registry(settings)).decode_by_rules(messages, now_ms() * 1000)
    partitions, times = np.array([messages[at].partition() for at in decoded.kept]), decoded.table[TIME].to_numpy()
    return {partition: float(np.median(times[partitions == partition])) for partition in set(partitions.tolist())}
