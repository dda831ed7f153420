"""The image's conditions under a read-only root: a uid with no name, and no folder that it can write to."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

# Root ignores permissions, so it becomes another user, once Python has loaded what it needs from root's folders.
PROGRAM = """
import os, sys
import numba
numba.njit(lambda x: x + 1)(1)
from f3.planner.simd import jit
if sys.argv[1] == "stranger" and os.getuid() == 0:
    os.setgid(54321)
    os.setuid(54321)

@jit.kernel
def double(x):
    return 2 * x

print(double(21), sum(double.stats.cache_hits.values()))
"""


def test_kernels_run_from_a_cache_that_cannot_be_written_and_without_one():
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "program.py").write_text(PROGRAM)

        def run(user, cache):
            env = os.environ | {"NUMBA_CACHE_DIR": str(folder / cache), "HOME": "/", "TMPDIR": name}
            return subprocess.check_output([sys.executable, "program.py", user], cwd=folder, env=env, text=True).split()

        assert run("builder", "kernels") == ["42", "0"]
        for path in [folder, *folder.rglob("*")]:
            path.chmod(0o555)
        assert run("stranger", "kernels") == ["42", "1"]
        assert run("stranger", "missing") == ["42", "0"]
