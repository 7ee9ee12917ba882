"""LangChain's standard tests, and two turns of Vercel's AI SDK, against a real daemon.

The model's replies are scripted, so a failure is the server's or the library's, and never a small model's.
The prompt, the parser and the API are real. docs/contributing.md#drills has the commands.
"""

import argparse
import json
import os
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from drills.apps import HERE, daemon_for, expect, served
from homeserve.models.locate import fetch_model
from tests.support.daemon import Daemon
from tests.support.shaped import SHAPES, write_shape
from tests.support.wire import written_call

JOKE = {"setup": "Why do cats nap?", "punchline": "They can."}
LANGCHAIN_REPLIES = {
    "<tool_response>\n": "Done.",
    "magic_function(3)": written_call("magic_function", input=3),
    "magic_function_no_args()": written_call("magic_function_no_args"),
    "Pirate greeting": written_call("greeting_generator", answer_style="pirate"),
    "Hello!": written_call("magic_function", input=1),
    "weather in San Francisco": written_call("get_weather", location="San Francisco"),
    "你好": written_call("unicode_customer", customer_name="你好啊集团", description="A company"),
    "こんにちは": written_call(
        "unicode_customer", customer_name="こんにちは株式会社", description="A company"
    ),
    '"name": "JokeDict"': written_call("JokeDict", **JOKE),
    '"name": "Joke"': written_call("Joke", **JOKE),
    "joke about cats": json.dumps(JOKE),
    "": "Hello there.",
}
"""By a cue in the prompt, of which the first that matches wins."""


@contextmanager
def scripted(replies: dict[str, str]) -> Iterator[tuple[Daemon, str]]:
    """A daemon whose model has the starter's vocabulary and computes quickly, and a key for it."""
    with tempfile.TemporaryDirectory() as folder:
        model = write_shape(
            SHAPES["tiny-dense"], Path(folder, "tiny.gguf"), vocabulary=fetch_model("starter")
        )
        with daemon_for("openai", replies, model, limits={"context": 2048}) as (daemon, told):
            yield daemon, told["key"]


def langchain(environment: Path) -> None:
    with scripted(LANGCHAIN_REPLIES) as (daemon, key):
        variables = {"DRILL_URL": daemon.url, "DRILL_KEY": key, "DRILL_MODEL": "any"}
        options = [
            "-q",
            "-rfEx",
            "--tb=short",
            "-p",
            "no:cacheprovider",
            "-c",
            os.devnull,
            "--asyncio-mode=auto",
        ]
        command = [str(environment / "bin/pytest"), *options, str(HERE / "langchain_suite.py")]
        expect(
            subprocess.run(command, env=os.environ | variables).returncode == 0, "the standard tests passed"
        )


def vercel(environment: Path) -> None:
    # The word is only in the first reply, so the second comes only if that reply reached the prompt.
    word, question, answer = secrets.token_hex(8), "Think of a word.", "I remember it."
    with scripted({word: answer, question: word}) as (daemon, key):
        arguments = (str(environment), f"{daemon.url}/v1", key, "any", question, "And?")
        report = json.loads(subprocess.check_output(["node", str(HERE / "vercel.mjs"), *arguments]))
        expect(report["references"] == 2, "each second turn named the first reply by its id")
        expect(report["answers"] == [answer] * 2, "that reply reached the model, streamed or not")
        served(daemon)


def main() -> None:
    drills = {"langchain": langchain, "vercel": vercel}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=drills)
    parser.add_argument("environment", type=Path, help="where the library is installed")
    arguments = parser.parse_args()
    drills[arguments.library](arguments.environment.absolute())
    print("The drill passed.")


if __name__ == "__main__":
    main()
