"""A state folder whose disk can be filled."""

import os
import resource
import shutil
import subprocess
from contextlib import contextmanager, suppress

SIZE = "128m"
LOG_ROOM_BYTES = 32 << 10


class SmallDisk:
    """A tmpfs of its own. For a user who may not mount one, a limit on the size of the worker's files stands in."""

    def __init__(self, folder):
        self._folder = folder

    def __enter__(self):
        self._folder.mkdir()
        command = ["mount", "-t", "tmpfs", "-o", f"size={SIZE}", "tmpfs", self._folder]
        self._is_mounted = not subprocess.run(command, capture_output=True).returncode
        return self

    def __exit__(self, *_):
        if self._is_mounted:
            subprocess.run(["umount", "--lazy", self._folder], check=True)

    def full(self, worker):
        return self._filled() if self._is_mounted else _files_limited(worker)

    @contextmanager
    def _filled(self):
        filler = self._folder / "filler"
        with filler.open("ab") as file:
            while free := shutil.disk_usage(self._folder).free:
                with suppress(OSError):  # The worker is writing too.
                    os.posix_fallocate(file.fileno(), filler.stat().st_size, free)
        yield
        filler.unlink(missing_ok=True)


@contextmanager
def _files_limited(worker):
    def limit(size):
        if worker.alive:
            resource.prlimit(worker.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    limit(worker.log_path.stat().st_size + LOG_ROOM_BYTES)
    yield
    limit(resource.RLIM_INFINITY)
