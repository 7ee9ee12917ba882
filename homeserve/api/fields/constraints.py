"""Read the JSON schema that a request asks for, and refuse any output constraint that we cannot enforce."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from homeserve.api.body import parse_json
from homeserve.api.routing import NO_STATE, not_offered
from homeserve.chat.requests import ANY_JSON_OBJECT, Schema
from homeserve.values.errors import RequestError


@dataclass(frozen=True, slots=True)
class Format:
    schema: Schema | None = None
    strict: bool = False


def _bare(schema: object) -> Format:
    if isinstance(schema, str) and schema.lstrip().startswith("{"):
        schema = parse_json(schema.encode())
    match schema:
        case "" | "text" | False:
            return Format()
        case "json" | True:
            return Format(ANY_JSON_OBJECT)
        case dict():
            return Format(schema or ANY_JSON_OBJECT)
    raise ValueError('should be "json" or a JSON schema')


def _wrapped(wrapper: Any) -> Format:
    match wrapper:
        case {"type": "text"}:
            return Format()
        case (
            {"type": "json_schema" | "json_object", "json_schema": {"schema": dict(schema)} as holder}
            | ({"type": "json_schema" | "json_object", "schema": dict(schema)} as holder)
            | ({"type": "json" | "json_schema" | "json_object", "value": dict(schema)} as holder)
        ):
            return Format(schema, strict=True in (holder.get("strict"), wrapper.get("strict")))
        case {"type": "json_object", **rest} if rest.get("schema") is rest.get("json_schema") is None:
            return Format(ANY_JSON_OBJECT)
        case {"type": "json_schema" | "json_object"}:
            raise ValueError("should have an object at `json_schema.schema`, or at `schema`")
        case dict() if not wrapper:
            return Format()
    raise ValueError("should have the `type` text, json_object or json_schema")


def _wrapped_strict(wrapper: object) -> Format:
    return Format(_wrapped(wrapper).schema, strict=True)


_SCHEMA_FIELDS: dict[str, Callable[[object], Format]] = {
    "response_format": _wrapped,  # OpenAI's chat
    "text.format": _wrapped,  # OpenAI's Responses
    "output_config.format": _wrapped_strict,  # Anthropic
    "output_format": _wrapped_strict,
    "format": _bare,  # Ollama
    "json_schema": _bare,  # llama-server, SGLang, TabbyAPI
    "guided_json": _bare,  # vLLM
    "structured_outputs.json": _bare,
    "structured_outputs.json_object": _bare,
    "nvext.guided_json": _bare,  # NVIDIA's NIM
}

_GUIDES = ("grammar", "regex", "choice")
# Unsupported fields, grouped by the advice to give. One that is empty, false or zero is let through.
_REFUSED_FIELDS = {
    "Send a JSON schema; its `pattern` and `enum` are honoured.": (
        *("grammar", "grammar_string", "ebnf", "regex", "regex_pattern", "structural_tag"),
        *(prefix + guide for prefix in ("guided_", "nvext.guided_") for guide in _GUIDES),
        *(f"structured_outputs.{guide}" for guide in (*_GUIDES, "structural_tag")),
    ),
    "Use `logit_bias`, with token ids.": (
        *("allowed_token_ids", "bad_words", "banned_strings", "banned_tokens", "logits_processors"),
    ),
    "Use `stop`, with strings.": ("stop_token_ids", "stop_regex"),
    "Use `truncate: true`.": ("truncate_prompt_tokens",),
    "Offer the model a function, and have the app run it.": ("mcp_servers", "container"),
    "Set `chat_template` in the config.": ("chat_template",),
    NO_STATE: ("previous_response_id", "background", "thread.previous_message_id"),
    "Leave it out.": (
        *("audio", "echo", "lora", "min_tokens", "min_new_tokens", "use_beam_search", "prompt_logprobs"),
        *("include_stop_str_in_output", "image_data", "no_repeat_ngram_size"),
    ),
}
_REFUSED = [(path.split("."), way_out) for way_out, paths in _REFUSED_FIELDS.items() for path in paths]
_IN_WRAPPER = ("type", "schema", "value", "strict", "json_schema.schema", "json_schema.strict")
FORMAT_PATHS = (
    *(path for path, read in _SCHEMA_FIELDS.items() if read is _bare),
    *(f"{path}.{key}" for path, read in _SCHEMA_FIELDS.items() if read is not _bare for key in _IN_WRAPPER),
    *(path for paths in _REFUSED_FIELDS.values() for path in paths),
    *("modalities", "n", "best_of"),
)
"""Every key that `read_format` honours or refuses."""


def read_format(fields: Mapping[str, object]) -> Format:
    """Find the requested schema in any dialect's field. Raises RequestError for unsupported constraints."""
    _refuse_others(fields)
    found = {
        path: _read(path, read, fields)
        for path, read in _SCHEMA_FIELDS.items()
        if path.partition(".")[0] in fields
    }
    schemas = {path: form.schema for path, form in found.items() if form.schema is not None}
    exact = {path: schema for path, schema in schemas.items() if schema != ANY_JSON_OBJECT} or schemas
    if not exact:
        return Format()
    (first_path, first), *rest = exact.items()
    for path, schema in rest:
        if schema != first:
            raise RequestError(f"`{first_path}` and `{path}` give different schemas. Send one.", param=path)
    return Format(first, any(form.strict for form in found.values()))


def _read(path: str, read: Callable[[object], Format], fields: Mapping[str, object]) -> Format:
    if (value := _at(path.split("."), fields)) is None:
        return Format()
    try:
        return read(value)
    except ValueError as error:
        raise RequestError(f"`{path}` {error}.", param=path) from None
    except RequestError:
        raise RequestError(f"`{path}` should be a JSON schema, but is not valid JSON.", param=path) from None


def _refuse_others(fields: Mapping[str, object]) -> None:
    for steps, way_out in _REFUSED:
        if steps[0] in fields and _at(steps, fields):
            raise _refusal(".".join(steps), way_out)
    if "web_search_options" in fields:
        raise _refusal("web_search_options", "Offer the model a function, and have the app search.")
    if fields.get("modalities", []) not in ([], ["text"]):
        raise not_offered("Any of `modalities` but text", "Ask for text alone.", param="modalities")
    for name in ("n", "best_of"):
        if fields.get(name, 1) not in (1, "1"):
            raise not_offered(f"`{name}` other than 1", "Send one request for each choice.", param=name)


def _refusal(path: str, way_out: str) -> RequestError:
    return not_offered(f"`{path}`", way_out, param=path)


def _at(steps: list[str], value: object) -> object:
    for step in steps:
        value = value.get(step) if isinstance(value, Mapping) else None
    return value
