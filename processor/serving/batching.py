"""Computes together the calls that reach a server together."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from f3.processor.serving.answers import Answer, Request
from f3.processor.serving.replica import Replica


class _Call(NamedTuple):
    requests: list[Request]
    outcome: asyncio.Future[Answer]


class Batcher:
    """For one event loop. `is_alone` tells whether the call at hand is the only one that the server has."""

    def __init__(self, replica: Replica, is_alone: Callable[[], bool]) -> None:
        self._replica, self._is_alone = replica, is_alone
        self._waiting: dict[str, list[_Call]] = {}

    async def answer(self, model: str, requests: list[Request]) -> Answer:
        """Waits only for the calls that have already arrived. Raises Refused."""
        if self._is_alone():
            return self._answer_all(model, [requests])[0]
        loop = asyncio.get_running_loop()
        if not self._waiting:
            loop.call_soon(self._answer_waiting)
        self._waiting.setdefault(model, []).append(call := _Call(requests, loop.create_future()))
        return await call.outcome

    def _answer_waiting(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for model, calls in waiting.items():
            answers: list[Answer] = []
            with suppress(Exception):  # Each is then computed alone, and so gets only its own error.
                answers = self._answer_all(model, [call.requests for call in calls])
            for at, call in enumerate(calls):
                if call.outcome.cancelled():
                    continue
                try:
                    is_own = answers and not answers[at].ill_typed
                    call.outcome.set_result(answers[at] if is_own else self._answer_all(model, [call.requests])[0])
                except Exception as error:
                    call.outcome.set_exception(error)

    def _answer_all(self, model: str, calls: list[list[Request]]) -> list[Answer]:
        now_us, is_one = time.time_ns() // 1000, len(calls) == 1
        requests = calls[0] if is_one else [request for call in calls for request in call]
        answerer, (values, counts, ill_typed) = self._replica.compute(model, requests, now_us)
        parts = [values]
        if not is_one:
            ends = np.cumsum([len(call) for call in calls[:-1]])
            parts = np.split(values, ends if counts is None else np.append(0, np.cumsum(counts))[ends])
        lag = self._replica.lag.seconds
        return [
            Answer(answerer.layout, answerer.spec, call, [now_us] * len(call), part, lag, ill_typed)
            for call, part in zip(calls, parts, strict=True)
        ]
