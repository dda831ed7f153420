"""What a long-running process shows the outside: metrics, health and logs."""

import logging
import sys
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from http.server import ThreadingHTTPServer
from threading import Thread

import orjson
from prometheus_client import MetricsHandler, disable_created_metrics

from f3.artifacts.errors import F3Error

Check = Callable[[], bool]
_STANDARD_ATTRIBUTES = frozenset(vars(logging.makeLogRecord({}))) | {"message", "asctime"}


def serve_metrics(host: str, port: int, is_live: Check, is_ready: Check) -> ThreadingHTTPServer:
    """Serves /metrics, /live and /ready from a thread. Port 0 takes any free one."""
    checks = {"/live": is_live, "/ready": is_ready}

    class Handler(MetricsHandler):
        timeout = 10

        def handle(self) -> None:
            with suppress(ConnectionError):  # The caller gave up.
                super().handle()

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                super().do_GET()
            elif path not in checks:
                self.send_error(404, "try /metrics, /live or /ready")
            else:
                healthy = checks[path]()
                self.send_response(200 if healthy else 503)
                self.end_headers()
                self.wfile.write(b"ok\n" if healthy else b"not yet\n")

    disable_created_metrics()  # type: ignore[no-untyped-call]
    try:
        server = ThreadingHTTPServer((host, port), Handler)
    except (OSError, OverflowError) as error:
        raise F3Error(f"cannot serve metrics on {host}:{port}: {error}; choose another --metrics-port") from None
    Thread(target=server.serve_forever, name="metrics", daemon=True).start()
    return server


class _JsonLines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        entry = {"time": datetime.fromtimestamp(record.created, UTC), "level": record.levelname.lower()}
        entry |= {"logger": record.name, "message": record.getMessage()}
        entry |= {name: value for name, value in vars(record).items() if name not in _STANDARD_ATTRIBUTES}
        if record.exc_info:
            entry["exception"] = self.formatException(record.exc_info)
        return orjson.dumps(entry, default=str, option=orjson.OPT_UTC_Z).decode()


def start_logging() -> None:
    """To standard error: plain lines for a terminal, and otherwise one JSON object a line."""
    handler = logging.StreamHandler()
    plain = logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S")
    handler.setFormatter(plain if sys.stderr.isatty() else _JsonLines())
    logger = logging.getLogger("f3")
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
