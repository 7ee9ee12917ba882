"""Validate schemas and strict replies, with errors that say where the fault is.

A client's regular expressions run here, so only child processes use this module.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from jsonschema_rs import Draft202012Validator, ReferencingError, ValidationError
from llguidance import LLMatcher

from homeserve.chat.lark import Lark
from homeserve.chat.requests import Schema
from homeserve.chat.schemas import DEFINITIONS, children, pointed_at, standalone
from homeserve.chat.strict import StrictValue
from homeserve.values.errors import RequestError

_LONGEST_REASON_CHARS = 300
_COMPILER_PREAMBLE = re.compile(r"^at \d+\(\d+\): (failed to compile JSON schema: )?")
_GRAMMAR_LISTING = re.compile(r"\n +\d+ \|.*", re.DOTALL)


def unusable_schema(reason: str, path: Sequence[str] = (), tool: str | None = None) -> RequestError:
    return RequestError(
        f"The JSON schema{_of(tool)} cannot be used{_at(path)}: {_short(reason)}. Correct or simplify it.",
        code="invalid_schema",
        param="tools" if tool else None,
    )


def validator(schema: Schema, tool: str | None = None) -> Draft202012Validator:
    """Compile a standard schema. It is `offline`, so that a `$ref` cannot make this machine fetch a URL."""
    try:
        return Draft202012Validator(schema, validate_formats=True, offline=True)
    except ValidationError as error:
        path = [str(step) for step in error.instance_path if step != "properties"]
        raise unusable_schema(error.message, path, tool) from None
    except (ReferencingError, ValueError) as error:
        raise unusable_schema(str(error), tool=tool) from None


def check_reply(values: Sequence[StrictValue]) -> None:
    for text, schema, tool in values:
        try:
            validator(schema, tool).validate(json.loads(text))
        except ValidationError as error:
            keyword = next((step for step in reversed(error.schema_path) if isinstance(step, str)), "false")
            problem = f"breaks `{keyword}`{_at(list(map(str, error.instance_path)))}: {_short(error.message)}"
        except ValueError:
            problem = "is not whole JSON"
        else:
            continue
        # 400, because the official clients retry a 5xx, and at temperature 0 would get the same again.
        raise RequestError(
            f"The model's reply{_of(tool, ' for')} {problem}. Try again, say the rule in the prompt, "
            "or leave out `strict` to get such a reply anyway.",
            code="schema_not_met",
        )


def compile_failure(schema: Schema, tool: str | None) -> RequestError | None:
    """Explain why a schema does not compile, naming its innermost failing part. None if it compiles."""
    part, path, followed = schema, list[str](), set()
    if not (reason := _compiler_complaint(schema)):
        return None
    while True:
        inner = [(name, child) for keyword, name, child in children(part) if keyword not in DEFINITIONS]
        if isinstance(ref := part.get("$ref"), str) and ref not in followed:
            followed.add(ref)
            inner.append(("", pointed_at(ref, schema)))
        for name, child in inner:
            complaint = _compiler_complaint(standalone(child, schema)) if isinstance(child, dict) else ""
            # An optional property that nothing fits is no reason to fail.
            if complaint and ("Unsatisfiable" not in complaint or "Unsatisfiable" in reason):
                part, reason = child, complaint
                path += [name] * bool(name)
                break
        else:
            return unusable_schema(reason, path, tool)


def _compiler_complaint(schema: Any) -> str:
    lark = Lark({})
    failed, messages = LLMatcher.validate_grammar_with_warnings(lark.grammar(lark.json(schema)))
    if not failed:
        return ""
    first, *rest = _GRAMMAR_LISTING.sub("", _COMPILER_PREAMBLE.sub("", messages[0])).split("\n")
    if first.startswith("regex parse error") and rest:
        return f"{rest[-1].removeprefix('error: ')} in the pattern {rest[0].strip()}"
    return first


def _of(tool: str | None, preposition: str = " of") -> str:
    return f"{preposition} the tool `{tool}`" if tool else ""


def _at(path: Sequence[str]) -> str:
    return f" at `{_short('.'.join(path))}`" if path else ""


def _short(text: str) -> str:
    return text.partition("\n")[0][:_LONGEST_REASON_CHARS].rstrip(".")
