import gc
from threading import Event, Thread

import pytest

from f3.artifacts.gc_pause import gc_paused


@pytest.fixture(autouse=True)
def collector_on():
    gc.enable()
    yield
    gc.enable()


def test_a_pause_that_starts_as_another_thread_ends_one_leaves_the_collector_on(monkeypatch):
    second_began, first_ended, is_enabled = Event(), Event(), gc.isenabled

    def slow_is_enabled():
        enabled = is_enabled()
        second_began.set()
        first_ended.wait()
        return enabled

    def second():
        with gc_paused():
            second_began.set()

    thread = Thread(target=second)
    with gc_paused():
        monkeypatch.setattr(gc, "isenabled", slow_is_enabled)
        thread.start()
        second_began.wait()
    first_ended.set()
    thread.join()
    assert is_enabled()


@pytest.mark.parametrize("enabled", [True, False])
def test_nested_pauses_leave_the_collector_as_they_found_it(enabled):
    (gc.enable if enabled else gc.disable)()
    with gc_paused():
        with gc_paused():
            assert not gc.isenabled()
        assert not gc.isenabled()
    assert gc.isenabled() == enabled
