"""Real apps hold conversations with a real daemon, set up as `homeserve connect` says.

The starter model answers the plain turns itself. It is too small to call a tool, so for those turns its
tokens are scripted; the template, the parser, the API and the app's running of the tool are all real.
docs/contributing.md#drills has the commands.
"""

import argparse
import json
import os
import socket
import subprocess
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
import pytest

from homeserve.access import KeyStore, Rights
from homeserve.history.store import read_records
from homeserve.loadgen.text import prose
from homeserve.models.locate import fetch_model
from homeserve.models.remote import build_recipe
from homeserve.values.records import Record
from tests.support.daemon import Daemon, running_daemon
from tests.support.hub import running_hub
from tests.support.real_models import EMBEDDER, RERANKER, SMOLLM2_360M
from tests.support.shaped import Vocabulary, write_shape
from tests.support.wire import written_call

HERE = Path(__file__).parent
QUESTION = "What is the capital of France?"


def expect(holds: object, what: str) -> None:
    print(f"  {'ok' if holds else 'FAILED'}: {what}", flush=True)
    if not holds:
        raise SystemExit(1)


@contextmanager
def daemon_for(
    app: str, replies: dict[str, str], model: Path | None = None, context_tokens: int = 8192, **more: object
) -> Iterator[tuple[Daemon, dict[str, Any]]]:
    """`replies` maps text in a prompt to its scripted reply; the first that matches wins."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    settings = {
        "listen": {"port": port},
        "limits": {"slots": 2, "context": context_tokens, "reply_tokens": 64},
        "sampling": {"temperature": 0},
        **more,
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


def open_webui_documents(environment: Path, connection: str) -> None:
    """With its own defaults, each chunk is a request, and all are sent at once."""
    fact, question = "The passport is under the blue flowerpot.", "Where is the passport?"
    pages = [prose(f"page {number}", 900) for number in range(120)]
    pages[77] = f"{fact} {pages[77][:300]}"
    replies = {
        "concise title": '{"title": "The passport"}',
        "broad tags": '{"tags": ["House"]}',
        "follow-up questions": '{"follow_ups": []}',
        "search queries": json.dumps({"queries": [question]}),
    }
    models = {"search": "all-minilm", "rerank": str(build_recipe(RERANKER))}
    with (
        daemon_for("open-webui", replies, build_recipe(SMOLLM2_360M), 16_384, models=models) as (
            daemon,
            told,
        ),
        tempfile.NamedTemporaryFile("w", suffix=".txt") as document,
    ):
        print(*pages, sep="\n\n", file=document, flush=True)
        steps = (step["settings"] for step in told["steps"] if step["is_environment"])
        as_told = {name: value for settings in steps for name, value in settings.items()}
        variables = as_told | {
            "RAG_EMBEDDING_ENGINE": connection,
            "RAG_EMBEDDING_BATCH_SIZE": "1",
            "RAG_EMBEDDING_CONCURRENT_REQUESTS": "0",
            "OLLAMA_BASE_URL": f"{told['url']}/k/{told['key']}",
            "ENABLE_OPENAI_API": str(connection == "openai"),
            "ENABLE_OLLAMA_API": str(connection == "ollama"),
            "DEFAULT_MODEL_METADATA": json.dumps(
                {"capabilities": {"builtin_tools": False, "file_upload": True}}
            ),
        }
        report = run_in(
            environment, "open_webui_chat.py", "--document", document.name, question, variables=variables
        )
        (turn,) = report["turns"]
        expect(0 < len(turn["sources"]) < 10 and fact in turn["sources"][0], "the right passage came first")
        expect("flowerpot" in turn["heard"] and not turn["failed"], "the model answered from it")
        served(daemon)
        searches = read_records(daemon.state_dir, chat=False)
        print(f"  {Counter((r.model, r.request_class, r.outcome) for r in searches)}")
        expect(all(record.outcome == "completed" for record in searches), "no chunk was refused")
        expect(sum(record.model == "search" for record in searches) > 100, "each chunk was embedded here")
        expect(any(record.model == "rerank" for record in searches), "the passages were reranked here")


def ollama_command(environment: Path) -> None:
    """It pulls from a stand-in for the hub, on loopback."""
    starter = fetch_model("starter")
    build_recipe(EMBEDDER)
    with (
        pytest.MonkeyPatch.context() as monkeypatch,
        running_hub(monkeypatch) as hub,
        tempfile.TemporaryDirectory() as home,
    ):
        monkeypatch.setenv("HOMESERVE_MODELS_DIR", home)
        hub.publish(write_shape("tiny-dense", Path(home, "Tiny-Q8_0.gguf"), Vocabulary()))
        with daemon_for("ollama", {}, starter) as (daemon, told):
            admin = KeyStore(daemon.state_dir).add("owner", Rights(admin=True))

            def ollama(*arguments: str, key: str = told["key"]) -> str:
                variables = {"HOME": home, "OLLAMA_HOST": f"{told['url']}/k/{key}"}
                command: list[str | Path] = [environment / "bin/ollama", *arguments]
                result = subprocess.run(
                    command, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
                )
                said = result.stdout + (f"[failed] {result.stderr[-300:]}" if result.returncode else "")
                print(f"$ ollama {' '.join(arguments)}\n{said[:1200].rstrip()}")
                return said

            name, tiny = told["model"], "hf.co/acme/tiny:Q8_0"
            expect("[failed]" not in ollama("pull", name), "pulling the served model succeeds")
            expect("only an admin" in ollama("pull", tiny), "an ordinary key may not download")
            pulls = ollama("pull", tiny, key=admin) + ollama("pull", "all-minilm", key=admin)
            expect("[failed]" not in pulls and hub.sent_bytes, "an admin's pulls succeed")
            listed = ollama("list")
            expect(
                all(each in listed for each in (f"{name}:latest", tiny, "all-minilm:latest")),
                "all are listed",
            )
            expect("completion" in ollama("show", name), "show describes the chat model")
            expect("embedding" in ollama("show", "all-minilm"), "show describes the embedder")
            expect("Paris" in ollama("run", name, QUESTION), "run answers")
            expect("[failed]" not in ollama("run", tiny, "Hello"), "the pulled model runs")
            expect(len(json.loads(ollama("run", "all-minilm", "Hello"))) == 384, "run embeds")
            expect(len(ollama("ps").splitlines()) == 4, "ps has a row for each")
            worker_pid = daemon.status()["worker_pid"]
            expect("needs an admin key" in ollama("stop", name), "an ordinary key may not unload")
            ollama("stop", name, key=admin)
            expect(name not in ollama("ps") and not psutil.pid_exists(worker_pid), "stop frees the memory")
            expect("Paris" in ollama("run", name, QUESTION), "run loads it again")


DRILLS: dict[str, Callable[[Path], None]] = {
    "home-assistant": lambda environment: home_assistant(environment, "llama_cpp"),
    "home-assistant-ollama": lambda environment: home_assistant(environment, "ollama"),
    "open-webui": lambda environment: open_webui(environment, "openai"),
    "open-webui-ollama": lambda environment: open_webui(environment, "ollama"),
    "open-webui-documents": lambda environment: open_webui_documents(environment, "openai"),
    "open-webui-documents-ollama": lambda environment: open_webui_documents(environment, "ollama"),
    "ollama": ollama_command,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("drill", choices=DRILLS)
    parser.add_argument("environment", type=Path, help="the environment that the app is installed in")
    given = parser.parse_args()
    DRILLS[given.drill](given.environment.absolute())
    print("The drill passed.")
