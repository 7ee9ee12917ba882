"""What encoding a photo does to a voice command, and what a second turn costs. Use a quiet machine."""

import argparse
import asyncio
from typing import Any

import httpx
import uvloop

from benchmarks.voice import Voice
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
        voice = await Voice.alone(server)
        first_s = await voice.speak_during(asyncio.create_task(answer_s(daemon.url, photo)))
        reply = {"role": "assistant", "content": "A blur."}
        again_s = await answer_s(daemon.url, photo, reply, asking_about("Of what?"))
    print(f"A 12-megapixel photo: {first_s:.1f} s to a token, {again_s:.2f} s in the next turn.")
    print(voice.report())


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.pictures", description=__doc__)
    parser.add_argument("--model", help="one with a projector (SmolVLM-256M-Instruct)")
    uvloop.run(measure(parser.parse_args().model or str(build_smolvlm())))


if __name__ == "__main__":
    main()
