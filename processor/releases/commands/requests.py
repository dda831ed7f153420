"""Turns compiled definitions, and the options of a publish, into requests for the queue."""

import re
from collections.abc import Collection, Iterable
from typing import TypedDict

from f3.artifacts.catalogue.artifact import NAME, Artifact, pinned_name
from f3.artifacts.dsl.loading import Compiled, Problem
from f3.artifacts.errors import F3Error, choose_from
from f3.artifacts.graph.nodes import digest
from f3.artifacts.graph.schema import SourceSpec
from f3.processor.releases.records import MAX_REASON_LENGTH, Request, Verdict, author


class Options(TypedDict, total=False):
    """The options of `f3 publish` that bear on its verdicts."""

    upgrade: Collection[str]
    revert: Collection[str]
    accept_shift: str | None
    shift_of: Collection[str]  # The only features whose shifts are accepted; all, if it is empty.
    accept_cold: Collection[str]
    accept_absent: Collection[str]


def requests_of(compiled: Compiled, options: Options) -> dict[str, Request]:
    """By name, with features first, so that a model finds them queued. Raises F3Error for a mistaken option."""
    artifacts: dict[str, Artifact] = {**compiled.features, **compiled.models}
    if not artifacts and not compiled.problems:
        raise F3Error(
            "these files define no Feature or Model; name each value, like f3.Feature('clicks', week.count())"
        )
    _check_options(compiled, options)
    upgrade, revert = set(options.get("upgrade", ())), set(options.get("revert", ()))
    cold, absent = set(options.get("accept_cold", ())), set(options.get("accept_absent", ()))
    shift_of = tuple(sorted(set(options.get("shift_of", ()))))
    by, specs = author(), {spec for specs in compiled.declared.values() for spec in specs}
    digests = {spec: declaration_digest(spec) for spec in specs}
    requests = {}
    for name, artifact in artifacts.items():
        is_model = name in compiled.models
        features = _unversioned_pins(compiled, name) if is_model and (upgrade or cold) else {name}
        requests[name] = Request.model_construct(
            artifact=artifact,
            declarations=tuple([digests[spec] for spec in compiled.declared[name]]),
            by=by,
            upgrade=tuple(sorted(upgrade & features)) if is_model else (),
            revert=name in revert,
            accept=options.get("accept_shift") if is_model or not shift_of or name in shift_of else None,
            shift_of=shift_of if is_model else (),
            accept_cold=tuple(sorted(cold & features)),
            accept_absent=tuple(sorted(absent & _fields_read([artifact]))) if absent else (),
        )
    return requests


def declaration_digest(spec: SourceSpec) -> str:
    return digest(spec.model_dump())


def rejection_of(problem: Problem, submission: str) -> Verdict:
    """The verdict on what does not compile, and so is never queued."""
    reason = f"{problem.place}: {problem.message}" if problem.name else problem.message
    name = problem.name[:200] if problem.name else problem.place
    # A file's name need not be UTF-8, and a record must be.
    name, reason = (text.encode(errors="backslashreplace").decode() for text in (name, reason))
    return Verdict(name=name, outcome="rejected", submission=submission, reason=reason[:MAX_REASON_LENGTH])


def _check_options(compiled: Compiled, options: Options) -> None:
    reason = options.get("accept_shift")
    if reason is not None and not 0 < len(reason.strip()) <= len(reason) <= MAX_REASON_LENGTH:
        raise F3Error(f"--accept-shift takes the reason, in up to {MAX_REASON_LENGTH:,} characters")
    for name in options.get("shift_of", ()):
        if reason is None:
            raise F3Error('--shift-of only limits --accept-shift; add --accept-shift "why"')
        if not re.fullmatch(NAME, name):
            raise F3Error(f"--shift-of takes one feature's name, not {name!r:.140}; repeat it for several")
    if upgrade := set(options.get("upgrade", ())):
        movable = {name for model in compiled.models for name in _unversioned_pins(compiled, model)}
        for name in sorted(upgrade - movable):
            raise F3Error(f"no model in these files lists {name!r} without a version; {choose_from(name, movable)}")
    for name in sorted(set(options.get("revert", ())) - compiled.places.keys()):
        raise F3Error(f"these files define no {name!r} to revert; {choose_from(name, compiled.places)}")
    features = compiled.places.keys() - compiled.models.keys()
    for name in sorted(set(options.get("accept_cold", ())) - features):
        raise F3Error(f"these files define no feature {name!r} for --accept-cold; {choose_from(name, features)}")
    # What does not compile may be the field's only reader, and its mistake must not hold up the rest.
    if (absent := set(options.get("accept_absent", ()))) and not compiled.problems:
        read = _fields_read([*compiled.features.values(), *compiled.models.values()])
        for path in sorted(absent - read):
            raise F3Error(f"these files read no field {path!r} for --accept-absent; {choose_from(path, read)}")


def _unversioned_pins(compiled: Compiled, model: str) -> set[str]:
    return {pinned_name(pin) for pin in compiled.models[model].features or () if "@" not in pin}


def _fields_read(artifacts: Iterable[Artifact]) -> set[str]:
    return {path for artifact in artifacts for spec in artifact.sources for path in spec.fields}
