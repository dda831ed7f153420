"""How kernels are compiled, and where the machine code is kept."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from numba.core import caching

from f3.planner.opcodes import Op, SeriesOp

F = TypeVar("F", bound=Callable[..., Any])
# Kernels allocate nothing, so arrays need no reference counts; those cost more than most kernels' work.
_OPTIONS = {"nogil": True, "_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
# Gives a narrow field or a literal the one integer type, so that numba compiles what it is passed to only once.
wide = cast(Callable[[Any], int], np.int64)


# One of these is in this file, and in every other that defines a kernel or an intrinsic.
_KERNEL_MARKS = (b"simd.jit import", b"from numba")


def _cache_folder() -> Path:
    """The folder for compiled kernels, named by a digest of all their source.

    Numba notices a change in a kernel's own file, but not in a file that it calls into.
    """
    kernels = Path(__file__).resolve().parent
    root = Path(__file__).parents[2]
    sources = (file for folder in (root / "planner", root / "processor") for file in sorted(folder.rglob("*.py")))
    texts = [text for text in map(Path.read_bytes, sources) if any(mark in text for mark in _KERNEL_MARKS)]
    content = (
        b"".join([*texts, (root / "planner" / "opcodes.py").read_bytes()])
        + repr((list(Op), list(SeriesOp), numba.config.BOUNDSCHECK)).encode()
    )
    name = f"kernels-{blake2b(content, digest_size=8).hexdigest()}-{sys.implementation.cache_tag}"
    if numba.config.CACHE_DIR:
        return Path(numba.config.CACHE_DIR, name)
    if os.access(kernels, os.W_OK):
        return kernels / "__pycache__" / name
    home = os.path.expanduser("~")  # noqa: PTH111 (pathlib's raises for a uid that has no name)
    return Path(os.environ.get("XDG_CACHE_HOME") or f"{home}/.cache", "f3", name)


_CACHE = _cache_folder()


class _Locator(caching.UserProvidedCacheLocator):  # type: ignore[misc]
    def ensure_cache_path(self) -> None:
        with suppress(OSError):
            super().ensure_cache_path()


class _CacheImpl(caching.CompileResultCacheImpl):  # type: ignore[misc]
    _locator_classes = [_Locator]


class _Cache(caching.FunctionCache):  # type: ignore[misc]
    """Reads a folder that it cannot write, and does without one that it cannot read. Numba's own raises."""

    _impl_class = _CacheImpl

    def load_overload(self, *arguments: Any) -> Any:
        with suppress(OSError):
            return super().load_overload(*arguments)
        return None

    def save_overload(self, *arguments: Any) -> None:
        with suppress(OSError):
            super().save_overload(*arguments)


def kernel(function: F) -> F:
    """Compiles a loop that Python calls. The machine code is cached on disk, if there is a folder to write to."""
    return _cached(function, _OPTIONS)


def brief_kernel(function: F) -> F:
    """A kernel that keeps the GIL, since getting that back can take a hundred times as long as it runs."""
    return _cached(function, _OPTIONS | {"nogil": False})


def entry_point(function: F, *arguments: Any) -> F:
    """A kernel's machine code for arguments like these. A call to it checks no types, which saves microseconds."""
    return cast(F, cast(Any, function).compile(tuple(map(numba.typeof, arguments))))


def _cached(function: F, options: dict[str, Any]) -> F:
    dispatcher: Any = numba.njit(**options)(function)
    users_folder, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(_CACHE)
    try:
        dispatcher._cache = _Cache(function)
    finally:
        numba.config.CACHE_DIR = users_folder
    return cast(F, dispatcher)


def routine(function: F) -> F:
    """Compiles a function that only kernels call, for paths that they rarely take."""
    return cast(F, numba.njit(no_cpython_wrapper=True, **_OPTIONS)(function))


def inline(function: F) -> F:
    """Compiles a function that only kernels call, and inlines it into each."""
    return cast(F, numba.njit(no_cpython_wrapper=True, forceinline=True, **_OPTIONS)(function))
