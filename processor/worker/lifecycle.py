"""The states of a worker, and the moves between them."""

from enum import Enum, auto


class WorkerState(Enum):
    CREATED = auto()  # Connected, but not started.
    RESTORING = auto()  # Building its state from a snapshot and the journal: at its start, or to go back further.
    RUNNING = auto()  # Caught up with the journal.
    DRAINING = auto()  # Asked to stop. It reads no more of the sources, and commits what it has read.
    STOPPED = auto()
    FAILED = auto()


NEXT: dict[WorkerState, set[WorkerState]] = {
    WorkerState.CREATED: {WorkerState.RESTORING},
    WorkerState.RESTORING: {WorkerState.RUNNING, WorkerState.DRAINING, WorkerState.FAILED},
    WorkerState.RUNNING: {WorkerState.RESTORING, WorkerState.DRAINING, WorkerState.FAILED},
    WorkerState.DRAINING: {WorkerState.STOPPED, WorkerState.FAILED},
    WorkerState.STOPPED: set(),
    WorkerState.FAILED: set(),
}


class Lifecycle:
    """Only the thread that runs the worker moves it. Any thread may read `state`."""

    def __init__(self) -> None:
        self.state = WorkerState.CREATED

    def move_to(self, state: WorkerState) -> None:
        if state not in NEXT[self.state]:
            raise RuntimeError(f"a worker cannot go from {self.state.name} to {state.name}")
        self.state = state
