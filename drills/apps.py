"""Real apps hold conversations with a real daemon, set up as `homeserve connect` says. See docs/apps.md.

The starter model answers the plain turns itself. It is too small to call a tool, so for those turns its
tokens are scripted; the template, the parser, the API and the app's running of the tool are all real.
"""

import argparse
import json
import os
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from homeserve.history.store import read_records
from homeserve.models.locate import fetch_model
from homeserve.values.records import Record
from tests.support.daemon import Daemon, running_daemon
from tests.support.wire import written_call

HERE = Path(__file__).parent
QUESTION = "What is the capital of France?"


def expect(holds: object, what: str) -> None:
    print(f"  {'ok' if holds else 'FAILED'}: {what}", flush=True)
    if not holds:
        raise SystemExit(1)


@contextmanager
def daemon_for(
    app: str, replies: dict[str, str], model: Path | None = None, context_tokens: int = 8192
) -> Iterator[tuple[Daemon, dict[str, Any]]]:
    """`replies` maps text in a prompt to its scripted reply; the first that matches wins."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "listen": {"port": port},
        "limits": {"slots": 2, "context": context_tokens, "reply_tokens": 64},
    }
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "replies.json")
        script.write_text(json.dumps({"replies": replies}))
        worker = {"worker_module": "tests.support.fake_worker", "env": {"FAKE_WORKER": str(script)}}
        with running_daemon(model or fetch_model("starter"), Path(folder), settings, **worker) as daemon:
            yield daemon, json.loads(daemon.run("connect", app, "--new-key", "--json", check=True).stdout)


def run_in(
    environment: Path, script: str, *arguments: str, variables: dict[str, str] | None = None
) -> dict[str, Any]:
    command: list[str | Path] = [environment / "bin/python", HERE / script, *arguments]
    result = subprocess.run(command, env=os.environ | (variables or {}), stdout=subprocess.PIPE, check=True)
    report: dict[str, Any] = json.loads(result.stdout)
    print(json.dumps(report, indent=2, ensure_ascii=False))
    return report


def served(daemon: Daemon, refused: str = "") -> list[Record]:
    """All its requests, but for those that were meant to be `refused` with this code."""
    daemon.stop()  # which writes the last of the history
    records = read_records(daemon.state_dir)
    for record in records:
        print(
            f"  {record.owner_label} {record.request_class} {record.outcome} ({record.reason}): "
            f"{record.prompt_tokens} tokens in, of which {record.timings.cached_tokens} cached"
        )
    records = [record for record in records if record.reason != refused]
    expect(all(record.outcome == "completed" for record in records), "every request completed")
    return records


def home_assistant(environment: Path, integration: str) -> None:
    # The first cue is in the tool's result, so that reply comes only if the result reached the prompt.
    replies = {
        "action_done": "The kitchen lamp is on.",
        "Turn on the kitchen lamp.": written_call("intent__HassTurnOn", name="Kitchen lamp"),
    }
    with daemon_for("home-assistant", replies) as (daemon, told):
        openai, ollama, models = (step["settings"] for step in told["steps"][:3])
        url, key = (openai["URL"], openai["API key"]) if integration == "llama_cpp" else (ollama["URL"], "")
        sentences = (QUESTION, "Turn on the kitchen lamp.")
        arguments = (integration, url, key, models["Conversation agent"], *sentences)
        plain, command = run_in(environment, "home_assistant.py", *arguments)["turns"]
        expect(plain["heard"] and not plain["failed"], "the model's own reply was heard")
        expect((plain["lamp"], command["lamp"]) == ("off", "on"), "the tool call turned the lamp on")
        expect(command["heard"] == replies["action_done"], "the tool's result reached the model")
        expect({record.request_class for record in served(daemon)} == {"voice"}, "all of it was voice")


def open_webui(environment: Path, connection: str) -> None:
    replies = {
        "concise title": '{"title": "Paris and the time"}',
        "broad tags": '{"tags": ["Geography"]}',
        '"current_timestamp"': "I have read the clock.",
        "What time is it?": written_call("get_current_timestamp"),
    }
    with daemon_for("open-webui", replies) as (daemon, told):
        # Both connections name the daemon, so that the unused one has no default to fall back on.
        variables = told["steps"][0]["settings"] | {
            "OLLAMA_BASE_URL": f"{told['url']}/k/{told['key']}",
            "ENABLE_OPENAI_API": str(connection == "openai"),
            "ENABLE_OLLAMA_API": str(connection == "ollama"),
        }
        report = run_in(environment, "open_webui_chat.py", QUESTION, "What time is it?", variables=variables)
        plain, command = report["turns"]
        expect(plain["heard"] and not plain["failed"], "the model's own reply was shown")
        expect(command["calls"] == ["get_current_timestamp"], "the tool was called")
        expect("I have read the clock." in command["heard"], "the tool's result reached the model")
        expect(report["title"] == "Paris and the time", "the chat got its title")
        records = served(daemon)
        chats = [record for record in records if record.request_class == "chat"]
        others = {record.request_class for record in records if record not in chats}
        expect(len(chats) == 3 and others == {"background"}, "only the side jobs were background")
        expect(chats[1].timings.cached_tokens > 0.9 * chats[0].prompt_tokens, "they left the chat cached")
        expect({record.owner_label for record in records} == {"open-webui/laptop"}, "the person was named")


DRILLS: dict[str, Callable[[Path], None]] = {
    "home-assistant": lambda environment: home_assistant(environment, "llama_cpp"),
    "home-assistant-ollama": lambda environment: home_assistant(environment, "ollama"),
    "open-webui": lambda environment: open_webui(environment, "openai"),
    "open-webui-ollama": lambda environment: open_webui(environment, "ollama"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drill", choices=DRILLS)
    parser.add_argument("environment", type=Path, help="the virtual environment that the app is installed in")
    given = parser.parse_args()
    DRILLS[given.drill](given.environment.absolute())
    print("The drill passed.")
