"""The released commit, unpacked from the repository's history and run with our libraries."""

import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.processes import ROOT

COMMIT = "47913c5"


def install_released():
    """Returns the folder to put on PYTHONPATH. It outlasts the run, so that its kernels are compiled once."""
    folder = ROOT / ".f3" / f"released-{COMMIT}"
    if not folder.exists():
        command = ["git", "archive", COMMIT, "f3", "artifacts", "planner", "processor"]
        archive = subprocess.run(command, cwd=ROOT, capture_output=True)
        if archive.returncode:
            pytest.skip(f"the history lacks {COMMIT}; try git fetch --unshallow ({archive.stderr.decode().strip()})")
        folder.parent.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            unpacked = Path(scratch, "unpacked")
            unpacked.mkdir()
            subprocess.run(["tar", "-x"], input=archive.stdout, cwd=unpacked, check=True)
            with suppress(OSError):  # A parallel run was first.
                unpacked.rename(folder)
    return folder
