"""What encoding a photo does to a voice command, and what a second turn costs. Use a quiet machine."""

import argparse
import asyncio
import statistics
from typing import Any

import httpx
import uvloop

from benchmarks.embeddings import VOICE_MARGIN_S, VOICE_TIMES, first_token_s
from homeserve.config.settings import Settings
from homeserve.loadgen.server import Server
from homeserve.tuning.launcher import private_daemon
from tests.support.projectors import asking_about, noise, saved
from tests.support.smolvlm import build_smolvlm

PHOTO_SIZE = (4032, 3024)


async def answer_s(url: str, *messages: dict[str, Any]) -> float:
    async with httpx.AsyncClient(base_url=url, timeout=None, trust_env=False) as http:
        response = await http.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
    return response.raise_for_status().elapsed.total_seconds()


async def measure(model: str) -> None:
    photo = asking_about("What is this?", saved(noise(1, (252, 189)).resize(PHOTO_SIZE), "JPEG", quality=90))
    async with private_daemon(Settings(model=model)) as daemon, Server(daemon.url) as server:
        alone_s = statistics.median([await first_token_s(server, number) for number in range(7)])
        looking = asyncio.create_task(answer_s(daemon.url, photo))
        during_s: list[float] = []
        while not looking.done():
            during_s.append(await first_token_s(server, 100 + len(during_s)))
            await asyncio.wait([looking], timeout=1)
        reply = {"role": "assistant", "content": "A blur."}
        again_s = await answer_s(daemon.url, photo, reply, asking_about("Of what?"))
    print(f"A 12-megapixel photo: {looking.result():.1f} s to a token, {again_s:.2f} s in the next turn.")
    print(
        f"Voice's first token: {alone_s:.3f} s alone. In {len(during_s)} commands meanwhile: "
        f"{statistics.median(during_s):.3f} s median, {max(during_s):.3f} s at worst. "
        f"The target is {VOICE_TIMES * alone_s + VOICE_MARGIN_S:.3f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pictures", description=__doc__)
    parser.add_argument("--model", help="one with a projector (SmolVLM-256M-Instruct)")
    uvloop.run(measure(parser.parse_args().model or str(build_smolvlm())))


if __name__ == "__main__":
    main()
