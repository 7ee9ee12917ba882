"""Turn the items of a Responses request into messages in the shape that the other dialects send.

An item's other keys stay on its message, where they are named as ignored.
"""

from typing import Any

from homeserve.api.routing import Json

# Where the vendor's built-in tools keep a call's arguments, and the result of one that ran on the server.
_WHOLE_ARGUMENTS = ("action", "operation")
_ARGUMENTS = ("actions", "code", "queries", "revised_prompt")
_RESULTS = ("output", "outputs", "results", "result", "error")
_TOOL_CHANGES = ("additional_tools", "configuration_update")
_NOTICES = ("reasoning_deadline",)


def as_message(item: object) -> object:
    if not isinstance(item, dict) or not isinstance(kind := item.get("type"), str):
        return item
    rest = {name: value for name, value in item.items() if name != "type" and value is not None}
    if kind in _TOOL_CHANGES:
        return _message("system", {"type": kind, "tools": rest.pop("tools", None)}, rest)
    if kind in _NOTICES:
        return {"role": "system", "content": item}
    if kind == "current_time_reminder":
        return _message("system", f"The time is {rest.pop('current_time', 'unknown')}.", rest)
    if kind == "reasoning":
        return _message("thinking", rest.pop("content", None) or rest.pop("summary", None), rest)
    if kind == "agent_message":
        return {"role": "user", "name": rest.pop("author", None), **rest}
    if kind == "message":
        return rest
    if "role" in rest and "content" in rest:
        return item
    if kind.endswith("_output"):
        return _result(kind, rest)
    if kind.endswith("_call") or "call_id" in rest:
        return _call(kind, rest)
    return {"role": "user", "content": item}


def _message(role: str, content: object, rest: Json) -> Json:
    return rest | {"role": role, "content": content}


def _take_call_id(rest: Json) -> str:
    return str(rest.pop("call_id", None) or rest.pop("id", None) or "")


def _result(kind: str, rest: Json) -> Json:
    if kind == "tool_search_output":
        content: Any = {"type": kind, "tools": rest.pop("tools", None)}
    else:
        content = next((rest.pop(name) for name in (*_RESULTS, "content") if name in rest), None)
    known = {"tool_call_id": _take_call_id(rest), "is_error": rest.get("status") == "failed"}
    return _message("tool", content, rest | known)


def _call(kind: str, rest: Json) -> Json:
    """Convert a call. One that ran on the server holds its own result, which then follows it."""
    ran_on_server = "call_id" not in rest and kind not in ("function_call", "custom_tool_call")
    call: Json = {"id": _take_call_id(rest), "name": kind.removesuffix("_call")}
    call |= {name: rest.pop(name) for name in ("name", "namespace", "arguments", "input") if name in rest}
    if "arguments" not in call:
        whole = next((name for name in _WHOLE_ARGUMENTS if isinstance(rest.get(name), dict)), None)
        arguments = rest.pop(whole) if whole else {}
        call["arguments"] = arguments | {name: rest.pop(name) for name in _ARGUMENTS if name in rest}
    if not ran_on_server or kind == "tool_search_call":
        return rest | {"role": "assistant", "tool_calls": [call]}
    if kind == "image_generation_call" and "result" in rest:
        rest["result"] = {"type": "image", "data": rest["result"]}
    results = [rest.pop(name) for name in _RESULTS if name in rest]
    result = {"tool_use_id": call["id"], "content": results[0] if len(results) == 1 else results}
    use = {"input": call.pop("arguments"), **call}
    parts = [{"type": "server_tool_use", **use}, {"type": "server_tool_result", **result}]
    return _message("assistant", parts, rest)
