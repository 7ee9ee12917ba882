"""Choose a request's priority class (voice, chat, ...), guessing it for apps that name none."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from homeserve.access import Caller
from homeserve.chat.requests import ChatRequest, InfillRequest, RawRequest, TextRequest
from homeserve.config.settings import ClassSettings
from homeserve.values.errors import RequestError
from homeserve.values.jobs import REQUEST_CLASSES, RequestClass

CLASS_HEADER = "x-homeserve-class"
TASK_HEADER = "x-openwebui-task"

_BY_NAME: dict[str, RequestClass] = {name: name for name in REQUEST_CLASSES}
_UNAWAITED_TASKS = ("title", "tag", "follow", "emoji", "autocomplet")
_TASK_OPENING = "### Task:"
# Open WebUI words these like its side tasks, but someone's answer waits for them.
_AWAITED_TASK_PHRASES = ("search queries", "respond to the user query", "image generation")
_TASK_WORDING_CHARACTERS = 300
_VOICE_TOOL_MARKS = ("Hass", "GetLiveContext")
_FILL_IN_MARKS = ("fim_prefix", "fim▁begin", "<PRE>", "[PREFIX]")


@dataclass(frozen=True, slots=True)
class Classification:
    request_class: RequestClass
    one_off: bool
    """No follow-up is expected, so its cache is evicted before any conversation's."""
    thinks_by_default: bool


def classify(
    request: TextRequest,
    model: str,
    headers: Mapping[str, str],
    caller: Caller,
    classes: Mapping[RequestClass, ClassSettings],
    *,
    warm_up: bool = False,
) -> Classification:
    """Use the class that the client names; else background for a side task; else the key's; else a guess."""
    if warm_up:
        # A warm-up runs in the background, but needs the same prompt and cache as the request that follows
        # it.
        coming = classify(request, model, headers, caller, classes)
        return coming if _named(model, headers) else replace(coming, request_class="background")
    side_task, default_class = _is_side_task(request, headers), caller.default_class
    wanted = _named(model, headers)
    if wanted is None:
        unattended = side_task or headers.get("x-title", "").lower() == "karakeep"
        shaped = _by_shape(request)
        if unattended:
            wanted = "background"
        elif (default_class, shaped) == ("voice", "document"):
            wanted = shaped  # Home Assistant's AI tasks share the speakers' key.
        else:
            wanted = default_class or shaped
    granted = _within_ceiling(wanted, caller, classes)
    return Classification(
        granted,
        one_off=side_task or granted == "background",
        # A voice request does not think by default, even if its key's ceiling lowered its class.
        thinks_by_default=wanted != "voice" and granted != "background",
    )


def classify_texts(
    model: str,
    headers: Mapping[str, str],
    caller: Caller,
    classes: Mapping[RequestClass, ClassSettings],
    *,
    awaited: bool,
) -> RequestClass:
    """Classify texts to embed or rerank: an `awaited` search like a chat, indexing as a document or lower."""
    usual = caller.default_class or "chat"
    bulk: RequestClass = usual if classes[usual].priority > classes["document"].priority else "document"
    return _within_ceiling(_named(model, headers) or (usual if awaited else bulk), caller, classes)


def guess_class(
    headers: Mapping[str, str], caller: Caller, classes: Mapping[RequestClass, ClassSettings]
) -> RequestClass:
    """Guess the class from the headers and the key, to rank a request before its body is read."""
    named = _BY_NAME.get(headers.get(CLASS_HEADER, "").strip().lower())
    return _within_ceiling(named or caller.default_class or "chat", caller, classes)


def _within_ceiling(
    wanted: RequestClass, caller: Caller, classes: Mapping[RequestClass, ClassSettings]
) -> RequestClass:
    ceiling = caller.highest_class
    return ceiling if ceiling and classes[wanted].priority < classes[ceiling].priority else wanted


def _named(model: str, headers: Mapping[str, str]) -> RequestClass | None:
    if name := headers.get(CLASS_HEADER, "").strip().lower():
        if name not in _BY_NAME:
            raise RequestError(
                f"X-Homeserve-Class is {name[:40]!r}. Use one of {', '.join(REQUEST_CLASSES)}.",
                code="unknown_class",
            )
        return _BY_NAME[name]
    _, colon, suffix = model.lower().removesuffix(":latest").rpartition(":")
    return _BY_NAME.get(suffix) if colon else None


def _is_side_task(request: TextRequest, headers: Mapping[str, str]) -> bool:
    """Whether this is one of Open WebUI's background tasks: a title, tags or follow-up questions."""
    task = headers.get(TASK_HEADER, "").lower()
    if task and "{{" not in task:  # Versions before 0.10 send the placeholder unfilled.
        return any(name in task for name in _UNAWAITED_TASKS)
    if not isinstance(request, ChatRequest) or request.tools:
        return False
    turns = [message for message in request.messages if message.role != "system"]
    if len(turns) != 1 or not turns[0].content.startswith(_TASK_OPENING):
        return False
    instruction = turns[0].content[:_TASK_WORDING_CHARACTERS].partition("<chat_history>")[0].lower()
    return not any(phrase in instruction for phrase in _AWAITED_TASK_PHRASES)


def _by_shape(request: TextRequest) -> RequestClass:
    if isinstance(request, InfillRequest):
        return "code"
    if isinstance(request, RawRequest):
        marked = isinstance(request.prompt, str) and any(mark in request.prompt for mark in _FILL_IN_MARKS)
        if marked or request.suffix is not None:
            return "code"
        structured = request.schema is not None
    else:
        structured = request.structured
        if not structured and any(mark in tool.name for tool in request.tools for mark in _VOICE_TOOL_MARKS):
            return "voice"
    # A structured reply goes to a program, which waits for all of it.
    return "document" if structured else "chat"
