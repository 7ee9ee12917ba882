"""Requests and replies as they are on the wire, for tests that an SDK would hide something from."""

import json
import socket
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

CHAT = "/v1/chat/completions"


def saying(text, **fields):
    return {"model": "any", "messages": [{"role": "user", "content": text}], **fields}


def send_input(http, name, **options):
    """Sends a request from tests/inputs/models, each of which says what it expects."""
    case = json.loads((Path(__file__).parents[1] / "inputs/models" / f"{name}.json").read_bytes())
    return http.request(case["method"], case["path"], json=case["body"], **options)


def endless(text="Go on", **fields):
    """Runs until it is dropped or the context is full."""
    return saying(text, **{"ignore_eos": True, "stream": True, **fields})


def written_call(name, /, **arguments):
    """As a model writes it, in Hermes's syntax."""
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def chunks_of(stream_text):
    """The JSON chunks of server-sent events, and whether they ended with [DONE]."""
    data = [line.removeprefix("data: ") for line in stream_text.split("\n") if line.startswith("data: ")]
    done = data[-1:] == ["[DONE]"]
    return [json.loads(item) for item in (data[:-1] if done else data)], done


def deltas_of(chunks, field):
    deltas = (choice["delta"] for chunk in chunks for choice in chunk.get("choices", ()))
    return [delta[field] for delta in deltas if delta.get(field)]


@contextmanager
def unread_request(daemon, body, *, by_socket=False, headers=None):
    """Sends a chat request and reads nothing. Leaving the block hangs up."""
    url, data = urlsplit(daemon.url), json.dumps(body).encode()
    with socket.socket(socket.AF_UNIX if by_socket else socket.AF_INET) as connection:
        connection.connect(str(daemon.socket_path) if by_socket else (url.hostname, url.port))
        fields = {"Host": "localhost", "Content-Length": len(data), **(headers or {})}
        head = "".join(f"{name}: {value}\r\n" for name, value in fields.items())
        connection.sendall(f"POST {CHAT} HTTP/1.1\r\n{head}\r\n".encode() + data)
        yield connection


def phases(daemon):
    return sorted(request["phase"] for request in daemon.status()["requests"])


def wait_for_phases(daemon, *expected):
    daemon.wait_for(lambda: phases(daemon) == sorted(expected))
