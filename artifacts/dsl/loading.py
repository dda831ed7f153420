"""Runs definition files and gathers what compiles, and why the rest does not."""

import importlib
import os
import runpy
import sys
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path

from f3.artifacts.catalogue.artifact import Artifact, FeatureArtifact, ModelArtifact
from f3.artifacts.dsl.definitions import Feature, Model, collecting
from f3.artifacts.dsl.mistakes import Mistake, take_unblamed
from f3.artifacts.errors import F3Error, InvalidArtifact
from f3.artifacts.gc_pause import gc_paused
from f3.artifacts.graph.schema import SourceSpec


@dataclass(frozen=True, slots=True)
class Problem:
    name: str | None  # None when a whole file failed.
    place: str
    message: str
    needs_catalogue: bool = False  # Not a fault: a model reads features that others publish.

    def __str__(self) -> str:
        return f"{self.place}: {self.name}: {self.message}" if self.name else f"{self.place}: {self.message}"


@dataclass
class Compiled:
    """Unreleased artifacts by name, in the order in which they were written."""

    features: dict[str, FeatureArtifact] = field(default_factory=dict)
    models: dict[str, ModelArtifact] = field(default_factory=dict)
    # By name, its sources with all their fields, which its release registers.
    declared: dict[str, tuple[SourceSpec, ...]] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    problems: list[Problem] = field(default_factory=list)


def load(paths: Iterable[Path]) -> Compiled:
    """Runs Python files, and those under folders. Raises F3Error only if a path holds none."""
    definitions: list[Feature | Model] = []
    failures: list[Problem] = []
    with gc_paused():
        for file in _python_files(paths):
            outcome = _run(file)
            if isinstance(outcome, Problem):
                failures.append(outcome)
            else:
                definitions += outcome
        compiled = compile_all(definitions)
    compiled.problems[:0] = failures
    return compiled


def compile_all(definitions: Iterable[Feature | Model]) -> Compiled:
    """Compiles the definitions, and the features that their models list."""
    by_name: dict[str, list[Feature | Model]] = {}
    for definition in definitions:
        listed: Sequence[Feature | Model] = definition.features if isinstance(definition, Model) else ()
        for one in [*listed, definition]:
            by_name.setdefault(one.name, []).append(one)
    compiled = Compiled()
    for name, namesakes in by_name.items():
        compiled.places[name] = namesakes[0].place
        outcome = _one_outcome(namesakes)
        if isinstance(outcome, Mistake):
            compiled.problems.append(Problem(name, outcome.place, outcome.message))
            continue
        compiled.declared[name] = namesakes[0].specs
        if isinstance(outcome, FeatureArtifact):
            compiled.features[name] = outcome
        else:
            compiled.models[name] = outcome
    return compiled


def _one_outcome(namesakes: list[Feature | Model]) -> Artifact | Mistake:
    first = namesakes[0].outcome
    for other in namesakes[1:]:
        outcome = other.outcome
        if isinstance(first, Mistake) or isinstance(outcome, Mistake):
            return first if isinstance(first, Mistake) else outcome
        if outcome is not first and outcome.digest != first.digest:
            return Mistake(other.place, f"the name is also defined, differently, at {namesakes[0].place}; rename one")
    return first


def _python_files(paths: Iterable[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise F3Error(f"{path} does not exist; name a Python file of features, or a folder of them")
        try:
            found = list(_files_under(path, set())) if path.is_dir() else [path]
        except OSError as error:
            raise F3Error(f"cannot read {error.filename}: {error.strerror}") from None
        if not found or (not path.is_dir() and path.suffix != ".py"):
            raise F3Error(f"{path} holds no Python; name a .py file of features, or a folder of them")
        files |= {file.resolve(): file for file in found}
    return list(files.values())


def _files_under(folder: Path, visited: set[Path]) -> Iterator[Path]:
    visited.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith(".") or (entry / "pyvenv.cfg").exists():
            continue
        if entry.is_dir():
            yield from () if entry.resolve() in visited else _files_under(entry, visited)
        elif entry.suffix == ".py":
            yield entry


def _run(file: Path) -> list[Feature | Model] | Problem:
    take_unblamed()
    try:
        # A file's own prints must not spoil a command's JSON.
        with collecting() as built, _neighbours_importable(file), redirect_stdout(sys.stderr):
            runpy.run_path(str(file), run_name=file.stem)
    except (Exception, SystemExit) as error:
        return _failure(file, error)
    if unblamed := take_unblamed():
        return Problem(None, unblamed[0].place, unblamed[0].message)
    return built


def _failure(file: Path, error: BaseException) -> Problem:
    if isinstance(error, SyntaxError):
        place = f"{error.filename or file}:{error.lineno or 1}"
        return Problem(None, place, f"the file does not import: {error.msg}")
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(file)]
    cause = str(error) if isinstance(error, InvalidArtifact) else f"{type(error).__name__}: {error}"
    if isinstance(error, NameError) and error.name == "f3":
        cause += "; add `import f3`"
    return Problem(None, f"{file}:{lines[-1]}" if lines else str(file), f"the file does not import: {cause}")


@contextmanager
def _neighbours_importable(file: Path) -> Iterator[None]:
    """Lets a file import from its own folder and the current one, without another folder's modules leaking in."""
    folder = file.resolve().parent
    search_path, known, current = list(sys.path), set(sys.modules), Path.cwd()
    sys.path[:0] = [str(folder), str(current)]
    importlib.invalidate_caches()
    try:
        yield
    finally:
        sys.path[:] = search_path
        os.chdir(current)  # The next file may be named relative to it.
        for name in set(sys.modules) - known:
            top = name.partition(".")[0]
            if top not in known and ((folder / f"{top}.py").exists() or (folder / top).is_dir()):
                del sys.modules[name]
