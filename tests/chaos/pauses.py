"""How long the bystanders waited during each kind of fault."""

from dataclasses import dataclass

import numpy as np


@dataclass
class Strike:
    kind: str
    start_us: int
    end_us: int  # When the next one struck.
    is_alone: bool  # It found all in order, and had been recovered from by its end.


def pause_table(strikes, workloads, came_at_us):
    """Markdown. A wait is from an event's sending to its vector's reading; in a silence a model gives no vectors."""
    timings = []  # For each model: when its events were sent and when their vectors came, in the order of the latter.
    for workload in workloads:
        for model in workload.model_names:
            came = came_at_us[model]
            timings.append((np.array([workload.sent_at_us[id] for id in came]), np.array(list(came.values()))))

    def wait(strike):
        return max(
            (came - sent)[(came > strike.start_us) & (sent < strike.end_us)].max(initial=0) for sent, came in timings
        )

    def silence(strike):
        return max(
            np.diff(came)[(came[1:] > strike.start_us) & (came[:-1] < strike.end_us)].max(initial=0)
            for _, came in timings
        )

    def longest(measure, some):
        return f"{max(map(measure, some)) / 1e6:.1f} s" if some else ""

    lines = [
        "| Fault | Times | Alone | Longest wait, alone | Longest silence, alone | Longest wait, among others |",
        "|---|---|---|---|---|---|",
    ]
    for kind in sorted({strike.kind for strike in strikes}):
        own = [strike for strike in strikes if strike.kind == kind]
        alone, others = ([strike for strike in own if strike.is_alone == wanted] for wanted in (True, False))
        cells = kind.replace("_", " "), len(own), len(alone), longest(wait, alone), longest(silence, alone)
        lines.append(f"| {' | '.join(map(str, cells))} | {longest(wait, others)} |")
    return "\n".join(lines)
