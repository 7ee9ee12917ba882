"""What the drills of Codex and Claude Code share. docs/contributing.md#drills has the commands.

Each agent runs with an empty home and environment, in a network namespace that has only loopback. The model's
replies are scripted: it has the starter's vocabulary and template, and random weights. It does compute every
prompt, and the cache, the parser, the API and the agent's running of the tool are all real.
"""

import argparse
import os
import secrets
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from drills.apps import daemon_for
from homeserve.models.locate import fetch_model
from tests.support.daemon import Daemon
from tests.support.shaped import SHAPES, write_shape

NOTE = "note.txt"
QUESTION = f"What is the word in {NOTE}?"
ANSWER = "I have read the note."
CONTEXT_TOKENS = 32_768


def leave_the_network() -> None:
    """Runs this program again, unless it is already alone with loopback."""
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        fetch_model("starter")
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", *sys.orig_argv])
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)


@contextmanager
def daemon_that_reads_the_note(app: str, home: Path, call: str) -> Iterator[tuple[Daemon, dict[str, Any]]]:
    """The word is only in the file, so the answer comes only if the result of `call` reached the prompt."""
    word = secrets.token_hex(8)
    (home / "work").mkdir()
    (home / "work" / NOTE).write_text(word)
    shape = SHAPES["tiny-dense"] | {"context_length": CONTEXT_TOKENS}
    model = write_shape(shape, home / "tiny.gguf", vocabulary=fetch_model("starter"))
    with daemon_for(app, {word: ANSWER, QUESTION: call}, model, CONTEXT_TOKENS) as running:
        yield running


def run_agent(
    command: Sequence[str | Path], home: Path, prompt: str, variables: Mapping[str, str] | None = None
) -> str:
    result = subprocess.run(
        command,
        input=prompt,
        cwd=home / "work",
        env={"HOME": str(home), "PATH": os.environ["PATH"], **(variables or {})},
        stdout=subprocess.PIPE,
        text=True,
        timeout=1800,
        check=False,
    )
    print(result.stdout)
    return result.stdout


def main(drill: Callable[[Path, Path], None], description: str | None) -> None:
    """`drill` is given the agent's command and its home."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("command", type=Path, help="the agent's own")
    command = parser.parse_args().command.absolute()
    leave_the_network()
    with tempfile.TemporaryDirectory() as home:
        drill(command, Path(home))
    print("The drill passed.")
