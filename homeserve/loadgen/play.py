"""Three ways to send requests. Each returns one sample for every request, in the order they were sent."""

import asyncio
from collections.abc import Callable, Iterable, Sequence

from homeserve.loadgen.sample import PlannedRequest, Sample
from homeserve.loadgen.server import Server

OnSample = Callable[[Sample], None]


class _Sender:
    """Sends the requests of one run, and collects their samples."""

    def __init__(self, server: Server, on_sample: OnSample | None) -> None:
        self.origin_s = asyncio.get_running_loop().time()
        self._server = server
        self._on_sample = on_sample
        self._samples: list[Sample] = []

    async def send_in_turn(self, requests: Iterable[PlannedRequest]) -> None:
        for request in requests:
            self._samples.append(await self._server.send(request, self.origin_s))
            if self._on_sample:
                self._on_sample(self._samples[-1])

    def samples(self) -> list[Sample]:
        return sorted(self._samples, key=lambda sample: sample.sent_s)


async def play_closed(
    server: Server, requests: Sequence[PlannedRequest], clients: int, on_sample: OnSample | None = None
) -> list[Sample]:
    """Run a closed loop: each client sends the next request as soon as its last one has ended."""
    sender, backlog = _Sender(server, on_sample), iter(requests)
    async with asyncio.TaskGroup() as group:
        for _ in range(clients):
            group.create_task(sender.send_in_turn(backlog))
    return sender.samples()


async def play_waves(
    server: Server, requests: Sequence[PlannedRequest], wave_size: int, on_sample: OnSample | None = None
) -> list[Sample]:
    """Send `wave_size` requests at once, and the next wave when all of them have ended."""
    sender = _Sender(server, on_sample)
    for start in range(0, len(requests), wave_size):
        async with asyncio.TaskGroup() as group:
            for request in requests[start : start + wave_size]:
                group.create_task(sender.send_in_turn([request]))
    return sender.samples()


async def play_timed(
    server: Server, requests: Sequence[PlannedRequest], on_sample: OnSample | None = None
) -> list[Sample]:
    """Run an open loop: send each request at its `at_s`, however far behind the server is."""
    sender = _Sender(server, on_sample)
    async with asyncio.TaskGroup() as group:
        for request in sorted(requests, key=lambda request: request.at_s):
            await asyncio.sleep(sender.origin_s + request.at_s - asyncio.get_running_loop().time())
            group.create_task(sender.send_in_turn([request]))
    return sender.samples()
