"""Open WebUI talks to a daemon, driven in a browser. `apps.py` runs this in Open WebUI's environment.

It starts Open WebUI with the connection settings that it inherits, signs up, types the given sentences
into one chat, waits for the side jobs, and prints what was saved as JSON.
"""

import argparse
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

import httpx
from playwright.sync_api import Page, sync_playwright

T = TypeVar("T")

PATIENCE_S = 900
# Nothing but the daemon: no update check, telemetry, model download or default upstream.
OFFLINE = {
    "OFFLINE_MODE": "true",
    "ANONYMIZED_TELEMETRY": "false",
    "ENABLE_COMMUNITY_SHARING": "false",
    "ENABLE_EVALUATION_ARENA_MODELS": "false",
}
QUIET_BROWSER = [
    "--disable-background-networking",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def wait_for(condition: Callable[[], T], what: str) -> T:
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise SystemExit(f"Gave up waiting for {what}")
        time.sleep(2)
    return value


@contextmanager
def running_open_webui(folder: str) -> Iterator[httpx.Client]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    server = subprocess.Popen(
        [Path(sys.executable).with_name("open-webui"), "serve", "--host", "127.0.0.1", "--port", str(port)],
        cwd=folder,
        env={"RAG_EMBEDDING_ENGINE": "openai", **os.environ, **OFFLINE, "DATA_DIR": folder},
        stdout=sys.stderr,
    )
    api = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=PATIENCE_S, trust_env=False)

    def answers() -> bool:
        if server.poll() is not None:
            raise SystemExit("Open WebUI stopped")
        with suppress(httpx.TransportError):
            return api.get("/health").is_success
        return False

    try:
        wait_for(answers, "Open WebUI to start")
        yield api
    finally:
        server.terminate()
        server.wait()


def sign_up(api: httpx.Client) -> str:
    person = {"name": "laptop", "email": "laptop@example.com", "password": os.urandom(12).hex()}
    token: str = api.post("/api/v1/auths/signup", json=person).raise_for_status().json()["token"]
    api.headers["Authorization"] = f"Bearer {token}"
    api.post("/api/v1/users/user/settings/update", json={"ui": {"showChangelog": False}}).raise_for_status()
    return token


def saved_chat(api: httpx.Client) -> Any:
    chats = api.get("/api/v1/chats/").raise_for_status().json()
    return api.get(f"/api/v1/chats/{chats[0]['id']}").json() if chats else None


def finished_replies(api: httpx.Client) -> list[dict[str, Any]]:
    chat = saved_chat(api)
    messages = chat["chat"]["history"]["messages"].values() if chat else []
    return [message for message in messages if message["role"] == "assistant" and message.get("done")]


def talk(api: httpx.Client, page: Page, sentence: str) -> dict[str, object]:
    earlier = len(finished_replies(api))
    page.locator("#chat-input").click()
    page.keyboard.type(sentence)
    page.locator("#send-message-button").click()
    reply = wait_for(lambda: finished_replies(api)[earlier:], "a reply")[0]
    # Its side jobs run in the same task as the reply, after it.
    tasks = f"/api/tasks/chat/{saved_chat(api)['id']}"
    wait_for(lambda: not api.get(tasks).raise_for_status().json()["task_ids"], "the side jobs")
    calls = [item["name"] for item in reply.get("output", []) if item["type"] == "function_call"]
    sources = [passage for source in reply.get("sources", []) for passage in source["document"]]
    return {
        "said": sentence,
        "heard": reply["content"],
        "failed": "error" in reply,
        "calls": calls,
        "sources": sources,
    }


def attach(api: httpx.Client, page: Page, document: Path) -> None:
    page.locator("#chat-input").wait_for()
    with page.expect_response(
        lambda response: response.url.split("?")[0].endswith("/api/v1/files/")
    ) as upload:
        page.locator("input[type=file][multiple]").first.set_input_files(document)

    def outcome() -> str:
        status: str = api.get(f"/api/v1/files/{upload.value.json()['id']}/process/status").json()["status"]
        return status if status in ("completed", "failed") else ""

    if wait_for(outcome, "the document to be indexed") == "failed":
        raise SystemExit("Open WebUI could not index the document")
    page.wait_for_timeout(5000)  # the page learns of it by polling


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sentences", nargs="+")
    parser.add_argument("--document", type=Path, help="to attach before the first sentence")
    given = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        running_open_webui(folder) as api,
        sync_playwright() as playwright,
    ):
        token = sign_up(api)
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_BROWSER)
        page = browser.new_page()
        page.set_default_timeout(PATIENCE_S * 1000)
        page.add_init_script(f"localStorage.token = {token!r}")
        page.goto(str(api.base_url))
        if given.document:
            attach(api, page, given.document)
        turns = [talk(api, page, sentence) for sentence in given.sentences]
        chat = saved_chat(api)
    print(json.dumps({"version": version("open-webui"), "turns": turns, "title": chat["title"]}))


if __name__ == "__main__":
    main()
