import os
import threading
import time

# Only a test that fails waits this long, so it allows for a busy machine that has yet to compile the kernels.
PATIENCE_SECONDS = int(os.environ.get("TEST_PATIENCE_SECONDS", 240))


def wait_until(condition, timeout=PATIENCE_SECONDS, what=None, interval=0.02):
    """Returns the first true result of `condition()`. `what` is text, or a function that gives it."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            described = what() if callable(what) else what or condition.__qualname__
            raise TimeoutError(f"waited {timeout} s for {described}")
        time.sleep(interval)
    return result


class Freezer:
    """Holds the first thread that calls a method, and lets the others pass."""

    def __init__(self, monkeypatch, at):
        self.is_frozen, self.thaw = threading.Event(), threading.Event()
        owner, name = at
        original = getattr(owner, name)

        def held(*arguments):
            if not self.is_frozen.is_set():
                self.is_frozen.set()
                self.thaw.wait(PATIENCE_SECONDS)
            return original(*arguments)

        monkeypatch.setattr(owner, name, held)
