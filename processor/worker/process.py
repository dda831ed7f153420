"""A worker as a process of its own: signals, the metrics port, and how Python and the allocator are tuned."""

import ctypes
import logging
import signal
import sys
from pathlib import Path

from f3.artifacts.errors import F3Error
from f3.processor.monitoring import serve_metrics
from f3.processor.settings import Settings
from f3.processor.threads import SWITCH_SECONDS
from f3.processor.worker.state_folder import StateFolder
from f3.processor.worker.worker import Worker

DEFAULT_METRICS_PORT = 9464
# glibc's M_TRIM_THRESHOLD, M_TOP_PAD and M_MMAP_THRESHOLD. It would hand each batch's memory back to the
# kernel and fault it in again for the next.
MALLOC_OPTIONS = {-1: 16 << 20, -2: 2 << 20, -3: 16 << 20}

log = logging.getLogger("f3.worker")


def run_worker(settings: Settings, state_dir: Path, metrics_host: str, metrics_port: int | None) -> None:
    """Serves until SIGTERM or SIGINT. Raises F3Error."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in MALLOC_OPTIONS.items():
            mallopt(option, value)
    sys.setswitchinterval(SWITCH_SECONDS)  # No thread may keep the GIL from the events for long.
    folder = StateFolder(state_dir, settings.namespace)
    worker = Worker(settings, folder)
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: worker.stop())
    try:
        port = DEFAULT_METRICS_PORT + folder.slot if metrics_port is None else metrics_port
        server = serve_metrics(metrics_host, port, worker.is_live, worker.is_ready)
    except F3Error:
        if metrics_port is not None:
            raise
        server = serve_metrics(metrics_host, 0, worker.is_live, worker.is_ready)
    log.info(
        "worker %s has its metrics at http://%s:%d/metrics", folder.identity.worker_id, metrics_host, server.server_port
    )
    worker.run()
