"""The servers that answer requests for features: how to start each on loopback, ask it, and time its answers."""

import shutil
import socket
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count, cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.contenders import PEERS, peers_python
from benchmarks.trial import STALL_SECONDS, Trial
from benchmarks.usage import Meter
from f3.artifacts.errors import F3Error
from f3.processor.serving.connections import Host
from tests.support.processes import Process, free_port

Call = Callable[[], Any]
Row = dict[str, Any]
CANDIDATES = 100
BEAVA_FRAME, BEAVA_BATCH_GET, BEAVA_JSON = struct.Struct(">IHB"), 0x24, 1


@dataclass(frozen=True)
class FeatureServer:
    """Each call makes the next of some prepared requests, and returns the reply's body."""

    processes: list[Process]
    one_row: Call
    candidates: Call


def candidates_of(rows: Sequence[Row]) -> list[tuple[Row, list[str]]]:
    """For some of the rows, the ads to rank."""
    ads = list(dict.fromkeys(row["ad_id"] for row in rows))
    return [(row, list(islice(cycle(ads), at, at + CANDIDATES))) for at, row in enumerate(rows[:100])]


def http_calls(port: int, path: str, bodies: Sequence[object] = (None,)) -> Call:
    """Every server gets the same client, which does no more than send prepared bytes and find the reply's end."""
    host = Host(f"http://127.0.0.1:{port}", None, None)
    messages = cycle([host.message(path.encode(), b"" if body is None else orjson.dumps(body)) for body in bodies])

    def call() -> bytearray:
        if (reply := host.exchange(next(messages), STALL_SECONDS)).status != 200:
            raise F3Error(f"{path} gave {reply.status}: {reply.body[:300].decode(errors='replace')}")
        return reply.body

    return call


def start_f3(trial: Trial, rows: Sequence[Row], *models: str) -> tuple[FeatureServer, int]:
    """Also returns its port."""
    port = free_port()
    process = trial.commands.start("serve", *models, "--port", port, "--state-dir", f"server-{port}")
    process.wait_for_log("ready, for", STALL_SECONDS)
    auctions = [row | {"candidates": [{"ad_id": ad} for ad in ads]} for row, ads in candidates_of(rows)]
    calls = (
        http_calls(port, "/v1/models/ranker/features", rows),
        http_calls(port, "/v1/models/auction/features", auctions),
    )
    return FeatureServer([process], *calls), port


def start_beava(trial: Trial, rows: Sequence[Row]) -> FeatureServer:
    python, (http, tcp, admin) = _python(), (free_port() for _ in range(3))
    addresses = ["--http-addr", f"127.0.0.1:{http}", "--tcp-addr", f"127.0.0.1:{tcp}", "--memory-only"]
    process = trial.commands.spawn([python.with_name("beava"), *addresses], {"BEAVA_ADMIN_ADDR": f"127.0.0.1:{admin}"})
    _await_port(process, tcp)
    _set_up(trial, "beava_setup", f"tcp://127.0.0.1:{tcp}")

    def body(row: Row, ads: list[str]) -> Row:
        return {"requests": [{"table": "user", "key": row["user_id"]}, *({"table": "ad", "key": ad} for ad in ads)]}

    connection = socket.create_connection(("127.0.0.1", tcp))
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    replies, payloads = connection.makefile("rb"), cycle([orjson.dumps(body(*one)) for one in candidates_of(rows)])

    def candidates() -> bytes:
        payload = next(payloads)
        connection.sendall(BEAVA_FRAME.pack(len(payload) + 3, BEAVA_BATCH_GET, BEAVA_JSON) + payload)
        return replies.read(BEAVA_FRAME.unpack(replies.read(BEAVA_FRAME.size))[0] - 3)

    if (found := candidates().count(b"_s0_7d_impressions")) != 1 + CANDIDATES:
        raise F3Error(f"beava has features for {found} of {1 + CANDIDATES} keys")
    return FeatureServer([process], http_calls(http, "/batch_get", [body(r, [r["ad_id"]]) for r in rows]), candidates)


def start_feast(trial: Trial, rows: Sequence[Row]) -> FeatureServer:
    if not shutil.which("redis-server"):
        raise F3Error("Feast needs redis-server on the PATH; install it, or pass --only f3 --only beava")
    redis_port, port = free_port(), free_port()
    redis = trial.commands.spawn(["redis-server", "--bind", "127.0.0.1", "--port", redis_port, "--save", ""])
    _await_port(redis, redis_port)
    pq.write_table(pa.Table.from_pylist(list(rows)), trial.folder / "asked.parquet")
    _set_up(trial, "feast_setup", redis_port)
    options = ["--host", "127.0.0.1", "--port", port, "--no-access-log", "--registry_ttl_sec", 3600]
    process = trial.commands.spawn([_python().with_name("feast"), "serve", *options])
    _await_port(process, port)

    def calls(asked: list[tuple[Row, list[str]]]) -> Call:
        entities = ({"user_id": [row["user_id"]] * len(ads), "ad_id": ads} for row, ads in asked)
        return http_calls(
            port, "/get-online-features", [{"feature_service": "ranker", "entities": e} for e in entities]
        )

    server = FeatureServer([process, redis], calls([(r, [r["ad_id"]]) for r in rows]), calls(candidates_of(rows)))
    if (found := server.candidates().count(b"PRESENT")) != 202 * CANDIDATES:
        raise F3Error(f"Feast has {found:,} of {202 * CANDIDATES:,} values and keys")
    return server


def cpu_ms(server: FeatureServer, call: Call, seconds: float) -> float:
    """The server's, for each of as many calls as fit."""
    call()
    meter, end = Meter(process.pid for process in server.processes), time.monotonic() + seconds
    before, calls = meter.read(), 0
    while time.monotonic() < end:
        call()
        calls += 1
    return 1000 * (meter.read() - before).cpu_seconds / calls


def open_loop(call: Call, per_second: float, goes_on: Callable[[float], bool]) -> np.ndarray:
    """Each call's wait in milliseconds. One that an earlier reply held up counts from when it was due.

    `goes_on` is given the seconds so far.
    """
    call()
    waits, began, free_at = [], time.perf_counter(), 0.0
    for number in count():
        due = began + number / per_second
        time.sleep(max(due - time.perf_counter(), 0))
        sent = time.perf_counter()
        call()
        wait = max(free_at - due, 0) + time.perf_counter() - sent  # A late timer is not the server's doing.
        waits.append(wait)
        free_at = due + wait
        if not goes_on(time.perf_counter() - began):
            break
    return 1000 * np.array(waits)


def _python() -> Path:
    return peers_python(".venv-serving", "serving-requirements.txt", "beava and Feast")


def _set_up(trial: Trial, script: str, address: object) -> None:
    process = trial.commands.spawn([_python(), "-P", PEERS / f"{script}.py", address, trial.folder])
    if process.wait(STALL_SECONDS):
        raise F3Error(f"{script} failed:\n{process.log[-3000:]}")


def _await_port(process: Process, port: int) -> None:
    def listens() -> bool:
        with socket.socket() as probe:
            return not probe.connect_ex(("127.0.0.1", port))

    process.wait_until(listens, STALL_SECONDS)
