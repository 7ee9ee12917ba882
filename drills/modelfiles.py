"""Custom models move over from the real Ollama in one command, and then answer as they do there.

Ollama runs on loopback with a home of its own, and `ollama create` makes its store from the starter.
docs/contributing.md#drills has the command.
"""

import argparse
import math
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import yaml

from drills.apps import expect
from homeserve.models.locate import fetch_model
from tests.support.daemon import DEFAULTS, running_daemon

# Ollama's default penalty depends on its version, so the base model names one.
BASE = "FROM {starter}\nPARAMETER repeat_penalty 1\nPARAMETER temperature 0\nPARAMETER num_predict 40\n"
STOP, TIE_NATS = ".", 0.2
CUSTOM = {
    "pip": 'SYSTEM "You are Pip, a pirate. Tell everyone your name."\nPARAMETER num_predict 12\n',
    "homework": 'SYSTEM "You are a tutor. Give short hints."\nMESSAGE user "What is 2 + 2?"\n'
    f'MESSAGE assistant "Count on your fingers."\nPARAMETER stop "{STOP}"\n',
}
ASKED = [{"role": "user", "content": "Who are you? Tell me about the sea."}]
CASES: dict[str, tuple[str, dict[str, Any]]] = {
    "a chat": ("chat", {"messages": ASKED}),
    "its own system message": ("chat", {"messages": [{"role": "system", "content": "You are Ann."}, *ASKED]}),
    "its own length and stop": ("chat", {"messages": ASKED, "options": {"num_predict": 20, "stop": ["?"]}}),
    "a prompt": ("generate", {"prompt": ASKED[0]["content"]}),
}


@contextmanager
def running_ollama(program: Path, home: Path) -> Iterator[httpx.Client]:
    """Start Ollama with the base model and the custom ones."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        url = f"http://127.0.0.1:{probe.getsockname()[1]}"
    variables = {"HOME": str(home), "PATH": os.environ["PATH"], "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
    with (home / "ollama.log").open("w") as log:
        server = subprocess.Popen([program, "serve"], env=variables, stdout=log, stderr=log)
    try:
        with httpx.Client(base_url=url, timeout=300, trust_env=False) as http:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    print(f"Ollama {http.get('/api/version').json()['version']}")
                    break
                time.sleep(0.2)
            modelfiles = {"smol:135m": BASE.format(starter=fetch_model("starter"))}
            modelfiles |= {name: f"FROM smol:135m\n{lines}" for name, lines in CUSTOM.items()}
            for name, text in modelfiles.items():
                (home / "Modelfile").write_text(text)
                subprocess.run(
                    [program, "create", name], env=variables, cwd=home, capture_output=True, check=True
                )
            yield http
    finally:
        server.terminate()
        server.wait()


def ask(http: httpx.Client, model: str, route: str, body: dict[str, Any], **more: object) -> dict[str, Any]:
    options = {"num_thread": 1, **body.get("options", {})}
    asked = {"model": model, "stream": False, "logprobs": True, "top_logprobs": 3, **body, **more}
    reply: dict[str, Any] = (
        http.post(f"/api/{route}", json=asked | {"options": options}).raise_for_status().json()
    )
    return reply


def outcome(reply: dict[str, Any]) -> tuple[str, str]:
    return reply.get("response") or reply["message"]["content"], reply["done_reason"]


def part_at_a_tie(one: dict[str, Any], other: dict[str, Any]) -> bool:
    """Whether two greedy replies first differ where two tokens are so close that rounding decides."""
    shorter, longer = sorted((one["logprobs"], other["logprobs"]), key=len)
    for token, chosen in zip([*(each["token"] for each in shorter), STOP], longer, strict=False):
        if token != chosen["token"]:
            rivals = {each["token"]: each["logprob"] for each in chosen["top_logprobs"]}
            gap: float = chosen["logprob"] - rivals.get(token, -math.inf)
            print(f"They part at {token!r} and {chosen['token']!r}, which are {gap:.2f} nats apart.")
            return gap < TIE_NATS
    return False


def turns(prompt: str) -> list[str]:
    """Split a prompt into turns, with the system's first: Ollama puts a request's own after the MESSAGEs."""
    found = prompt.replace("<|im_end|>", "").split("<|im_start|>")[1:]
    return sorted(found, key=lambda turn: not turn.startswith("system"))


def move_over(environment: Path, home: Path) -> None:
    with running_ollama(environment / "bin/ollama", home) as ollama:
        variables = {
            "OLLAMA_MODELS": str(home / ".ollama/models"),
            "HOMESERVE_STATE_DIR": str(home / "state"),
        }
        (config := home / "pulled.yaml").write_text(yaml.safe_dump(DEFAULTS))
        pull = [sys.executable, "-m", "homeserve", "pull", "--from-ollama", "--config", str(config)]
        expect(not subprocess.run(pull, env=os.environ | variables).returncode, "one command brings them all")
        pulled = yaml.safe_load(config.read_text())
        # This worker samples for real, and also writes down each prompt.
        (script := home / "worker.json").write_text("{}")
        variables["FAKE_WORKER"] = str(script)
        with running_daemon(pulled["model"], home, pulled, "tests.support.fake_worker", variables) as daemon:
            presets = [model["presets"] for model in daemon.status()["models"]]
            expect(presets == [["smol:135m", *sorted(CUSTOM)]], "the three share one worker")
            endings = {}
            for name in CUSTOM:
                for case, (route, body) in CASES.items():
                    theirs, ours = (ask(http, name, route, body) for http in (ollama, daemon.http))
                    print(f"{name}, given {case}\nOllama:    {outcome(theirs)}\nhomeserve: {outcome(ours)}")
                    rendered = ask(ollama, name, route, body, _debug_render_only=True)["_debug_info"]
                    prompt = script.with_suffix(".prompt").read_text()
                    expect(turns(prompt) == turns(rendered["rendered_template"]) != [], "the prompts agree")
                    expect(
                        outcome(theirs) == outcome(ours) or part_at_a_tie(theirs, ours), "so do the replies"
                    )
                    ends = [(reply["done_reason"], reply["eval_count"]) for reply in (theirs, ours)]
                    endings[name, case] = {(why, tokens if why == "length" else None) for why, tokens in ends}
            expect(endings["pip", "a chat"] == {("length", 12)}, "both end at the Modelfile's num_predict")
            expect(endings["homework", "a chat"] == {("stop", None)}, "both end at the Modelfile's stop")
            expect(
                endings["homework", "its own length and stop"] == {("length", 20)}, "a request beats those"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("environment", type=Path, help="the environment that Ollama is installed in")
    with tempfile.TemporaryDirectory() as folder:
        move_over(parser.parse_args().environment.absolute(), Path(folder))
    print("The drill passed.")
