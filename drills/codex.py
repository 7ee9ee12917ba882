"""The real Codex CLI completes a turn with a tool call, set up as `homeserve connect codex` says.

It runs with an empty home and environment, in a network namespace that has only loopback. The model's
replies are scripted: it has the starter's vocabulary and template, and random weights. It does compute every
prompt, and the cache, the parser, the API and Codex's running of the command are all real.
docs/architecture.md#drills has the command.
"""

import argparse
import json
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from drills.apps import daemon_for, expect, served
from homeserve.models.locate import fetch_model
from tests.support.shaped import SHAPES, write_shape
from tests.support.wire import written_call

QUESTION = "What is the word in note.txt?"
ANSWER = "I have read the note."


def leave_the_network() -> None:
    """Runs this program again, unless it is already alone with loopback."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        fetch_model("starter")
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", *sys.orig_argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


def run_codex(command: Path, home: Path, prompt: str) -> list[dict[str, Any]]:
    result = subprocess.run(
        [command, "exec", "--json", "--skip-git-repo-check", "-"],
        input=prompt,
        cwd=home / "work",
        env={"HOME": str(home), "PATH": os.environ["PATH"]},
        stdout=subprocess.PIPE,
        text=True,
        timeout=1800,
        check=False,
    )
    print(result.stdout)
    return [json.loads(line) for line in result.stdout.splitlines()]


def drill(command: Path, home: Path) -> None:
    word = secrets.token_hex(8)
    (home / "work").mkdir()
    (home / "work/note.txt").write_text(word)
    # The word is only in the file, so the answer comes only if the command's output reached the prompt.
    replies = {word: ANSWER, QUESTION: written_call("exec_command", cmd="cat note.txt")}
    shape = SHAPES["tiny-dense"] | {"context_length": 32_768}
    model = write_shape(shape, home / "tiny.gguf", vocabulary=fetch_model("starter"))
    with daemon_for("codex", replies, model, context_tokens=32_768) as (daemon, told):
        (home / ".codex").mkdir()
        (home / ".codex/config.toml").write_text(told["steps"][0]["file_text"])
        events = run_codex(command, home, QUESTION)
        items = {event["item"]["type"]: event["item"] for event in events if "item" in event}
        expect(word in items["command_execution"]["aggregated_output"], "Codex ran the command")
        expect(items["agent_message"]["text"] == ANSWER, "its output reached the model")
        expect(events[-1]["type"] == "turn.completed", "the turn completed")
        *_, last = run_codex(command, home, "Far too long. " * 10_000)
        expect("context window" in last["error"]["message"], "Codex knew an overflow for what it was")
        first, second = served(daemon, refused="context_length_exceeded")
        expect(
            second.timings.cached_tokens >= first.prompt_tokens, "the second request found the first cached"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("codex", type=Path, help="the codex command")
    given = parser.parse_args()
    leave_the_network()
    with tempfile.TemporaryDirectory() as folder:
        drill(given.codex.absolute(), Path(folder))
    print("The drill passed.")
