"""Helpers for connecting an app, which `homeserve connect` and the wizard share: its key and its notes."""

import difflib
import re
import textwrap
from collections.abc import Iterable, Iterator

from homeserve.access import Key, Rights
from homeserve.access.keys import find_active
from homeserve.client.apps import APPS, Instruction
from homeserve.values.errors import UsageError

KEY_TO_FILL_IN = "YOUR-KEY"
_WIDTH = 78


def app_name(typed: str) -> str:
    by_letters = {name.replace("-", ""): name for name in APPS}
    letters = re.sub("[^a-z]", "", typed.lower()).removesuffix("ngx")
    if letters in by_letters:
        return by_letters[letters]
    nearest = [by_letters[word] for word in difflib.get_close_matches(letters, by_letters, n=1)]
    problem = f"There are no settings for {typed!r}." if typed else "Name an app."
    advice = f"Did you mean {nearest[0]}?" if nearest else f"Choose from {', '.join(APPS)}."
    raise UsageError(f"{problem} {advice}")


def rights_for(name: str) -> Rights:
    suited = APPS[name]
    return Rights(
        default_class=suited.default_class,
        highest_class=suited.highest_class,
        front_end=suited.front_end,
        truncate=suited.truncate,
    )


def context_problems(name: str, context_tokens: int) -> Iterator[str]:
    if context_tokens < (wanted := APPS[name].least_context_tokens):
        typed = f"{wanted // 1024}k"
        yield (
            f"The context is too small: a conversation here holds {context_tokens:,} tokens, and this app "
            f"wants {wanted:,} or more, since its own instructions and tools come first. See what fits with "
            f"`homeserve estimate --context {typed}`, set limits.context, run `homeserve reload`, and run "
            "this again."
        )


def key_notes(name: str, key: str | None, keys: list[Key]) -> Iterator[str]:
    if key != KEY_TO_FILL_IN:
        return
    if find_active(keys, name):
        yield f"Replace {key} with the key named {name}. If it is lost, run `homeserve key rotate {name}`."
    else:
        command = f"`homeserve connect {name} --new-key`"
        yield f"Replace {key} with a key, or run {command} to make one and fill it in."


def as_text(name: str, steps: Iterable[Instruction]) -> str:
    def paragraph(step: Instruction) -> str:
        prose = textwrap.wrap(step.where, _WIDTH, break_on_hyphens=False, break_long_words=False)
        return "\n".join([*prose, *step.lines_to_type()])

    return "\n\n".join([APPS[name].title, *map(paragraph, steps)])
