"""Requests in process and over HTTP, beside beava and Feast with Redis."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import numpy as np
import orjson

import f3
from benchmarks import ads
from benchmarks.bench import Bench
from benchmarks.contenders import COPY_LOOP
from benchmarks.feature_servers import (
    CANDIDATES,
    Call,
    FeatureServer,
    Row,
    cpu_ms,
    http_calls,
    open_loop,
    start_beava,
    start_f3,
    start_feast,
)
from benchmarks.latency import P50, P99, latency, send_steadily
from benchmarks.results import CPU_SECONDS, PEAK_MB, Comparison, Sample, Target
from benchmarks.streaming import timed_ads
from benchmarks.trial import STALL_SECONDS, Trial
from benchmarks.usage import Meter
from benchmarks.workloads import AdsWorkload
from f3.artifacts.errors import F3Error

BEAVA, FEAST, ONLINE, EMPTY = "beava", "Feast with Redis", "f3 in process", "f3's empty round trip"
IDLE, ABSORBING, RELEASING = "f3, idle", "f3, absorbing 100,000 events a second", "f3, across a release"
CPU_MS = "Server CPU, ms"
ASKED_ROWS, PER_SECOND, FEAST_PER_SECOND, ABSORBED_PER_SECOND = 500, 1000, 20, 100_000
SPAWN = multiprocessing.get_context("spawn")
DIFFERENCES = (
    "f3 computes all 200 features over exact windows, and replies with packed float32s. beava keeps 120 of them, "
    "as the other 80 are arithmetic on those, over windows of arrival time, and is asked by `batch_get`: over its TCP "
    "protocol for candidates. Feast computes nothing: it reads 200 stored values, and replies with JSON."
)
ASK = 'ask = f3.Request("ask", fields={"user_id": str, "dwell_ms": int, "candidates": [{"ad_id": str}]})\n'
AUCTION = 'f3.Model("auction", features, on=ask, each=ask.candidates)\n'
RELEASE = """
features += [f3.Feature(f"events_{{days}}d", ads.by("user_id").window(f"{{days}}d").count()) for days in {days}]
ranker = """


def run(bench: Bench) -> Iterator[Comparison]:
    held, seconds = bench.events // 10, min(bench.events / 250_000, 2.0)
    absorbed = int(ABSORBED_PER_SECOND * seconds)
    # Few events trigger the stream, so that the worker leaves the server its share of the machine.
    workload = AdsWorkload(ads.events(held, seed=1), trigger="conversion")
    last_ms = workload.events["ts"][-1].as_py()
    rows = [row | {"ts": last_ms, "event_id": None} for row in workload.events[-ASKED_ROWS:].to_pylist()]
    with Trial(bench, workload) as trial:
        _deploy(trial)
        server, port = start_f3(trial, rows, "ranker", "auction")
        _check(workload, port)
        yield from _beside_peers(bench, trial, server, port, rows, seconds)
        if not bench.wants("f3"):
            return
        for process in trial.commands.processes[2:]:  # The peers.
            process.kill()
        alone = _footprint(trial, rows)
        yield from _under_change(bench, trial, server, port, rows, absorbed, seconds)
        server.processes[0].kill()
    with Trial(bench, workload) as trial:
        _deploy(trial, width := 20_000 if bench.events >= 100_000 else 400)
        yield Comparison(
            title=f"A server for one 200-feature model, from its start through {PER_SECOND:,} requests",
            samples={f"f3, with ads-{width} live": [_footprint(trial, rows)], "f3, with ads-200 live": [alone]},
            targets=[
                Target(subject=f"f3, with ads-{width} live", beside="f3, with ads-200 live", figure=figure, at_most=1.2)
                for figure in (CPU_SECONDS, PEAK_MB)
            ],
        )


def _deploy(trial: Trial, width: int = 200) -> None:
    """Publishes "ranker" on the events and "auction" on requests, sends the events, and starts a worker."""
    workload = trial.workload
    workload.write(trial.folder)
    auction = _renamed(workload.definitions, "asked").partition("ranker = ")[0] + AUCTION
    auction = auction.replace("(ads.dwell_ms - mean)", "(ask.dwell_ms - mean)").replace("def group", ASK + "def group")
    files = [trial.write("features.py", workload.definitions), trial.write("auction.py", auction)]
    if width > 200:
        wide = ads.definitions(width).replace('"ranker"', '"wide"').replace("on=ads", "on=ads, where=ads.price > 1e6")
        files.append(trial.write("wide.py", _renamed(wide, "wide")))
    roomy = {"F3_BUDGET_CPU_US": 1e6, "F3_BUDGET_STATE_BYTES": 1e9}
    trial.commands.run("publish", *files, env=roomy, timeout=900)
    trial.kafka.stage(trial.source, workload.records())()
    trial.start_worker("state")


def _renamed(definitions: str, prefix: str) -> str:
    return definitions.replace('f3.Feature(f"', f'f3.Feature(f"{prefix}_')


def _check(workload: AdsWorkload, port: int) -> None:
    row = len(workload.events) - 1
    with f3.Client(f"http://127.0.0.1:{port}", timeout=STALL_SECONDS) as client:
        [event] = workload.events[row:].to_pylist()
        for model in ("ranker", "auction"):
            [values] = client.features(model, event | {"candidates": [event]}).values
            if wrong := ads.Reference(workload.events, 200).mismatches(row, values):
                raise F3Error(f"{wrong} of {model}'s values differ from the reference")


def _waits(call: Call, goes_on: Callable[[float], bool], per_second: float = PER_SECOND) -> Sample:
    return dict(zip((P50, P99), np.percentile(open_loop(call, per_second, goes_on), (50, 99)).tolist(), strict=True))


def _beside_peers(
    bench: Bench, trial: Trial, own: FeatureServer, port: int, rows: list[Row], seconds: float
) -> Iterator[Comparison]:
    peers = {BEAVA: start_beava, FEAST: start_feast}
    servers = {"f3": own} | {name: start(trial, rows) for name, start in peers.items() if bench.wants(name)}
    runs = {name: lambda one=one: {CPU_MS: cpu_ms(one, one.candidates, seconds)} for name, one in servers.items()}
    yield Comparison(
        title=f"{CANDIDATES} candidates by 200 features",
        samples=bench.interleave(runs),
        targets=[Target(beside=BEAVA, figure=CPU_MS, at_most=0.5), Target(beside=FEAST, figure=CPU_MS, at_most=0.02)],
        note=DIFFERENCES,
    )
    with f3.Online("ranker", bootstrap_servers=trial.kafka.address, namespace=trial.name) as online:
        turns = iter(range(1 << 62))
        calls = {name: one.one_row for name, one in servers.items()}
        calls |= {ONLINE: lambda: online.features(rows[next(turns) % len(rows)]), EMPTY: http_calls(port, "/live")}
        runs = {
            name: partial(_waits, call, seconds.__gt__, FEAST_PER_SECOND if name == FEAST else PER_SECOND)
            for name, call in calls.items()
        }
        yield Comparison(
            title=f"One row of 200 features, {PER_SECOND:,} times a second ({FEAST_PER_SECOND} for Feast)",
            samples=bench.interleave(runs),
            targets=[
                Target(beside=BEAVA, figure=P50, at_most=1),
                Target(beside=EMPTY, figure=P50, at_most=2.5),
                Target(subject=ONLINE, beside=BEAVA, figure=P50, at_most=0.5),
            ],
        )


def _under_change(
    bench: Bench, trial: Trial, server: FeatureServer, port: int, rows: list[Row], absorbed: int, seconds: float
) -> Iterator[Comparison]:
    turns, client = iter(range(8, 1000)), f3.Client(f"http://127.0.0.1:{port}", timeout=STALL_SECONDS)
    last_ms, days = rows[0]["ts"], []

    def records(count: int, **fields: object) -> list[tuple[bytes, bytes]]:
        turn = next(turns)
        events = (rows[at % len(rows)] | fields | {"event_id": f"{turn}-{at}"} for at in range(count))
        return [(event["user_id"].encode(), orjson.dumps(event)) for event in events]

    def events_of(user: str) -> int:
        return int(client.features("auction", {"user_id": user, "ts": last_ms, "candidates": [{}]}).values[0, 0])

    def absorbing() -> Sample:
        before = events_of(rows[0]["user_id"])
        sent = records(absorbed, type="impression")
        sending = sender.submit(send_steadily, trial.kafka.config, trial.source, sent, ABSORBED_PER_SECOND)
        while events_of(rows[0]["user_id"]) == before:
            time.sleep(0.005)
        return _waits(server.one_row, lambda _: not sending.done())

    def releasing() -> Sample:
        """The model gains a longer window, which the server must fill from the journal."""
        days.append(next(turns))
        path = trial.write("features.py", trial.workload.definitions.replace("ranker = ", RELEASE.format(days=days)))
        width = len(server.one_row())
        publishing, widths = threads.submit(trial.commands.run, "publish", path), [width]

        def goes_on(_: float) -> bool:
            return not publishing.done() or (publishing.result() and widths[-1] == width)

        return _waits(lambda: widths.append(len(server.one_row())), goes_on)

    def fresh() -> Sample:
        count, user = int(1.5 * PER_SECOND * seconds), f"fresh{next(turns)}"
        sent = records(count, type="impression", user_id=user)
        sending, seen_at = sender.submit(send_steadily, trial.kafka.config, trial.source, sent, PER_SECOND), []
        while len(seen_at) < count:
            more = events_of(user) - len(seen_at)
            seen_at += [time.monotonic()] * more
            time.sleep(0.0005)
        waits_ms = 1000 * (seen_at - (sending.result() + np.arange(count) / PER_SECOND))
        return dict(zip((P50, P99), np.percentile(waits_ms[count // 10 :], (50, 99)).tolist(), strict=True))

    with client, ProcessPoolExecutor(1, SPAWN) as sender, ThreadPoolExecutor(1) as threads:
        runs = {IDLE: partial(_waits, server.one_row, seconds.__gt__), ABSORBING: absorbing, RELEASING: releasing}
        yield Comparison(
            title=f"One row over HTTP, {PER_SECOND:,} times a second, while the state changes",
            samples=bench.interleave(runs),
            targets=[Target(subject=name, beside=IDLE, figure=P99, at_most=3) for name in (ABSORBING, RELEASING)],
            note="The producer, Kafka, the worker and `f3 publish` share the server's machine.",
        )
        light = timed_ads(int(1.5 * PER_SECOND * seconds))
        yield Comparison(
            title=f"From producing an event to seeing it in an answer, {PER_SECOND:,} events a second",
            samples=bench.interleave(
                {"f3": fresh, COPY_LOOP.name: partial(latency, bench, COPY_LOOP, light, PER_SECOND)}
            ),
            targets=[Target(beside=COPY_LOOP.name, figure=P99, at_most=1.5)],
            note="The copy loop's wait ends when its output can be read.",
        )


def _footprint(trial: Trial, rows: list[Row]) -> Sample:
    """The first server fills the caches and waits for the worker, so the second is measured."""
    start_f3(trial, rows, "ranker")[0].processes[0].kill()
    server, _ = start_f3(trial, rows, "ranker")
    for _ in range(PER_SECOND):
        server.one_row()
    usage = Meter([server.processes[0].pid]).read()
    server.processes[0].kill()
    return {CPU_SECONDS: usage.cpu_seconds, PEAK_MB: usage.peak_bytes / 1e6}
