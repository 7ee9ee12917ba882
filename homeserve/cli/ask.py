"""`homeserve ask`: send one question to the daemon, and stream the answer."""

import json
import re
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from homeserve.cli.options import SERVER_FLAGS, Flags, JsonFlag, takes
from homeserve.client import Endpoint, Unreachable
from homeserve.client.chat_stream import ChunkChoice, ChunkReader
from homeserve.values.errors import UsageError
from homeserve.values.jobs import REQUEST_CLASSES

app = typer.Typer()

# Removed from replies, since a model can be talked into writing a terminal's escape sequences.
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@app.command()
@takes(*SERVER_FLAGS)
def ask(
    flags: Flags,
    text: Annotated[
        list[str], typer.Argument(metavar="TEXT", help="The question. A lone - stands for standard input.")
    ],
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    request_class: Annotated[
        str | None,
        typer.Option("--class", metavar="CLASS", help="voice, chat, code, document or background."),
    ] = None,
    name: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="One of `homeserve models`.")
    ] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, metavar="N", help="The longest reply.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Stream one answer from the daemon. Only the answer goes to standard output."""
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": _question(text)})
    body = {"model": name or "homeserve", "messages": messages, "max_tokens": max_tokens}
    headers = {"Content-Type": "application/json"}
    if request_class:
        headers["X-Homeserve-Class"] = _checked_class(request_class)
    endpoint = flags.endpoint()
    if name:
        _check_is_served(endpoint, name)
    if as_json:
        with endpoint.translating_errors(), endpoint.client(None) as client:
            response = client.post("/v1/chat/completions", content=json.dumps(body), headers=headers)
        print(json.dumps(endpoint.json_of(response), indent=2))
    else:
        _print_answer(_choices(endpoint, {**body, "stream": True}, headers))


def _question(words: list[str]) -> str:
    parts = (
        f"\n{sys.stdin.buffer.read().decode(errors='replace')}\n" if word == "-" else word for word in words
    )
    if question := " ".join(parts).strip():
        return question
    raise UsageError('The question is empty. Try: homeserve ask "Why is the sky blue?"')


def _checked_class(name: str) -> str:
    if name.lower() not in REQUEST_CLASSES:
        raise UsageError(f"--class is {name!r}. Use one of {', '.join(REQUEST_CLASSES)}.")
    return name


def _check_is_served(endpoint: Endpoint, name: str) -> None:
    """Refuse a name that no model has, since the default model would answer in its place."""
    with endpoint.translating_errors(), endpoint.client() as client:
        response = client.post("/api/show", content=json.dumps({"model": name}))
    if "model_not_found" in response.text:
        endpoint.check(response)


def _choices(endpoint: Endpoint, body: object, headers: dict[str, str]) -> Iterator[ChunkChoice]:
    with (
        endpoint.translating_errors(),
        endpoint.client(None) as client,
        client.stream("POST", "/v1/chat/completions", content=json.dumps(body), headers=headers) as response,
    ):
        if not response.is_success:
            response.read()
            endpoint.check(response)
        reader = ChunkReader()
        for data in response.iter_bytes():
            for chunk in reader.feed(data):
                yield from chunk.choices or ()
            if reader.done:
                return
    raise Unreachable(f"The answer from {endpoint} broke off before its end. The server's log may say why.")


def _print_answer(choices: Iterator[ChunkChoice]) -> None:
    """Print the answer as it streams. Reasoning goes to standard error, if that is a terminal."""
    watched, thinking, last, cut_short = sys.stderr.isatty(), False, "\n", False
    try:
        for choice in choices:
            delta = choice.delta or {}
            cut_short = cut_short or choice.finish_reason == "length"
            if watched and (thought := delta.get("reasoning_content")):
                typer.secho(_CONTROL_CHARACTERS.sub("", thought), nl=False, err=True, dim=True)
                thinking = True
            if content := _CONTROL_CHARACTERS.sub("", delta.get("content") or ""):
                if thinking:
                    thinking = False
                    print("\n", file=sys.stderr)
                print(content, end="", flush=True)
                last = content
    finally:
        if thinking or not last.endswith("\n"):
            print(file=sys.stderr if thinking else sys.stdout, flush=True)
    if cut_short:
        print("(The reply reached its token limit.)", file=sys.stderr)
