"""Requests to the workers' agents. They go through the scheduler, and each has a timeout."""

import asyncio
import time
from typing import Any

from gpudebug.capture.cluster.agent import Message

PINGS = 3
CHECK_INTERVAL_S = 0.5


class NoAnswer(Exception):
    """A worker did not answer. The message completes the sentence "The worker ..."."""


class Link:
    """Sends a request to a worker's agent, and raises NoAnswer if it has gone or is too slow."""

    def __init__(self, client: Any, token: str) -> None:
        import dask

        self._client, self._token = client, token
        patience = dask.config.get("distributed.comm.timeouts.connect")
        self.timeout_s: float = dask.utils.parse_timedelta(patience)
        self.leaving: set[str] = set()  # gone from the scheduler's list, but still listening

    async def addresses(self) -> list[str]:
        return list(await asyncio.wait_for(self._client.nthreads(), self.timeout_s))

    async def ask(self, address: str, action: str, **arguments: Any) -> Message:
        # Not `client.run`, which would write a line to the worker's log for each request.
        message = {"op": self._token, "action": action, **arguments}
        call = self._client.scheduler.broadcast(msg=message, workers=[address], on_error="ignore")
        request = asyncio.ensure_future(call)
        deadline = time.monotonic() + self.timeout_s
        try:
            while not (await asyncio.wait([request], timeout=CHECK_INTERVAL_S))[0]:
                if time.monotonic() > deadline:
                    raise NoAnswer(f"did not answer within {self.timeout_s:g} s")
                if address not in self.leaving and address not in await self.addresses():
                    raise NoAnswer("has gone")
        finally:
            request.cancel()
        answer: Message | None = request.result().get(address)
        if answer is None:
            raise NoAnswer("has gone")
        if "failure" in answer:
            raise NoAnswer(f"could not send it ({answer['failure']})")
        return answer

    async def clock_skew(self, address: str) -> tuple[int, int]:
        pings = []
        for _ in range(PINGS):
            sent_ns = time.time_ns()
            answer = await self.ask(address, "clock")
            pings.append((sent_ns, answer["unix_ns"], time.time_ns()))
        return skew_from(pings)


def skew_from(pings: list[tuple[int, int, int]]) -> tuple[int, int]:
    """What to add to a worker's Unix time to get ours, and the most by which that can be off.

    Each ping is our time of sending, the worker's time, and our time of receiving. Where they
    allow that the clocks agree, as on one host or under NTP, that is the better guess.
    """
    low = max(sent - theirs for sent, theirs, _ in pings)
    high = min(received - theirs for _, theirs, received in pings)
    skew = 0 if low <= 0 <= high else (low + high) // 2
    return skew, max(abs(high - skew), abs(skew - low))
