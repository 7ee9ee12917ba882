"""A speaker that sends a command each second, to show what some other load does to it."""

import asyncio
import statistics
from dataclasses import dataclass, field
from typing import Self, TypeVar

from homeserve.loadgen.sample import PlannedRequest
from homeserve.loadgen.server import Server
from homeserve.loadgen.text import prose

_TARGET_TIMES, _TARGET_MARGIN_S = 3, 0.3
_Result = TypeVar("_Result")


@dataclass
class Voice:
    server: Server
    alone_s: float
    during_s: list[float] = field(default_factory=list)

    @classmethod
    async def alone(cls, server: Server) -> Self:
        """Call while the server has nothing else to do."""
        return cls(server, statistics.median([await _first_token_s(server, number) for number in range(7)]))

    async def speak_during(self, load: asyncio.Task[_Result]) -> _Result:
        while not load.done():
            self.during_s.append(await _first_token_s(self.server, 100 + len(self.during_s)))
            await asyncio.wait([load], timeout=1)
        return load.result()

    def report(self) -> str:
        during_s = self.during_s
        return (
            f"Voice's first token: {self.alone_s:.3f} s alone. In {len(during_s)} commands meanwhile: "
            f"{during_s[0]:.3f} s for the first, {statistics.median(during_s):.3f} s median, "
            f"{max(during_s):.3f} s at worst. "
            f"The target is {_TARGET_TIMES * self.alone_s + _TARGET_MARGIN_S:.3f} s."
        )


async def _first_token_s(server: Server, number: int) -> float:
    message = {"role": "user", "content": prose(f"command {number}", 40)}
    sample = await server.send(PlannedRequest((message,), max_tokens=8, request_class="voice"))
    if sample.ttft_s is None:
        raise SystemExit(f"A voice command failed: {sample.error}")
    return sample.ttft_s
