"""Parse a message's content: text, or a list of parts in any dialect's shapes.

Apps resend their history with every turn, so an unreadable part becomes a placeholder and not an error. The
error is kept in `refusal`, and raised only for the message that is being answered.
"""

import base64
import json
import re
from dataclasses import dataclass, field
from typing import Any

from homeserve.api.body import parse_json
from homeserve.api.routing import not_offered
from homeserve.chat.events import ToolCall
from homeserve.chat.requests import Message
from homeserve.values.errors import RequestError

_DATA_URL = re.compile(r"data:(?P<type>[^,]{0,200});base64,", re.IGNORECASE)
_LINK = re.compile(r"\s*[a-z][a-z0-9+.-]{0,20}://", re.IGNORECASE)
_TEXT_FILE = re.compile(r"text/|application/(json|xml|(x-)?yaml)", re.IGNORECASE)
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")
_TEXT_TYPES = ("text", "input_text", "output_text")
_MEDIA = ("image", "audio", "video", "file", "document")


@dataclass(slots=True)
class Content:
    texts: list[str] = field(default_factory=list)
    thoughts: list[str] = field(default_factory=list)
    images: list[bytes] = field(default_factory=list)
    calls: list[ToolCall] = field(default_factory=list)
    results: list[Message] = field(default_factory=list)
    refusal: RequestError | None = None
    """Why some part could not be read."""

    @property
    def text(self) -> str:
        return "\n".join(self.texts)

    def add(self, content: object) -> None:
        for part in content if isinstance(content, list) else [content]:
            try:
                self._add_part(part)
            except RequestError as error:
                self.refusal = self.refusal or error
                self.texts.append(_note_for(part))

    def add_images(self, images: list[str]) -> None:
        self.add([{"type": "image", "image": image} for image in images if image])

    def _add_part(self, part: object) -> None:
        match part:
            case str(text):
                self.texts.append(text)
            case None | {"type": "redacted_thinking"}:
                pass
            case (
                {"type": "thinking", "thinking": thought}
                | {"type": "thinking" | "reasoning" | "reasoning_text" | "summary_text", "text": thought}
                | {"type": "reasoning", "reasoning": thought}
            ):
                self.thoughts.append(_read(thought).text)
            case {"text": str(text)} | {"refusal": str(text)}:
                self.texts.append(text)
            case {"type": "tool_use", "name": str(name), **rest}:
                self.calls.append(ToolCall(name, arguments_of(rest.get("input")), str(rest.get("id") or "")))
            case {"type": "tool_result", **rest}:
                self.results.append(_result(rest))
            case (
                {"image_url": {"url": str(data)} | str(data)}
                | {"type": "image", "source": {"data": str(data)} | {"url": str(data)}}
                | {"type": "image", "image": str(data)}
                | {"type": "image", "data": str(data)}
                | {"type": "image", "url": str(data)}
            ):
                self.images.append(_decoded(data))
            case {"source": {"type": "text", "data": inner} | {"type": "content", "content": inner}} | {
                "type": "search_result",
                "content": inner,
            }:
                self.add(inner)
            case {"file": {"file_data": str(data)}} | {"file_data": str(data)} if _is_text_file(data):
                self.texts.append(_decoded(data).decode(errors="replace"))
            case {"type": str(kind)} if kind not in _TEXT_TYPES:
                raise not_offered(f"Content of type {kind[:30]!r}", "Send text, or a picture in base64.")
            case _:
                raise RequestError('Content should be text, or a list of {"type": "text", "text": ...}.')


def arguments_of(arguments: object) -> dict[str, Any]:
    """Parse a past call's arguments. Broken ones become {}, or they would fail every later turn."""
    if isinstance(arguments, str):
        try:
            arguments = parse_json(arguments.encode())
        except RequestError:
            return {}
    return arguments if isinstance(arguments, dict) else {}


def read_result(result: object) -> Content:
    """Parse a tool's result: as content parts if it looks like them, and otherwise as JSON text."""
    parts = result if isinstance(result, list) else [result]
    return _read(result if all(map(_is_part, parts)) else json.dumps(result, ensure_ascii=False))


def _is_part(part: object) -> bool:
    match part:
        case None | str() | {"type": str(), "text": str()} | {"image_url": _} | {"file_data": _}:
            return True
        case {"type": str(kind), **rest}:
            return kind.startswith(("tool_", "search_")) or bool(rest.keys() & {"source", "data", kind})
    return isinstance(part, dict) and part.keys() == {"text"}


def _read(content: object) -> Content:
    read = Content()
    read.add(content)
    return read


def _result(block: dict[object, object]) -> Message:
    content = read_result(block.get("content"))
    text = f"Error: {content.text}" if block.get("is_error") else content.text
    return Message(
        "tool", text, tool_call_id=str(block.get("tool_use_id") or ""), images=tuple(content.images)
    )


def _is_text_file(data: str) -> bool:
    return bool((url := _DATA_URL.match(data)) and _TEXT_FILE.match(url["type"]))


def _decoded(data: str) -> bytes:
    if _LINK.match(data):
        raise not_offered("Fetching a picture from a link", "Send the picture itself, in base64.")
    digits = data[url.end() :] if (url := _DATA_URL.match(data)) else data
    digits = digits.translate(_URL_SAFE)
    try:
        if decoded := base64.b64decode(digits + "=" * (-len(digits) % 4), validate=True):
            return decoded
    except ValueError:
        pass
    raise RequestError("A picture or a file is empty, or is not base64. Send its bytes in base64.")


def _note_for(part: object) -> str:
    kind = str(part.get("type", "")) if isinstance(part, dict) else ""
    if medium := next((medium for medium in _MEDIA if medium in kind), None):
        return f"[Attached {medium}, which you cannot open]"
    return json.dumps(part, ensure_ascii=False)
