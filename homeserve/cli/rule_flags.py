"""The flags that set a person's rules, which `invite`, `key add` and `key set` share."""

import sys
from datetime import datetime
from typing import Annotated, Any

import typer

from homeserve.access import KeyStore, Rules
from homeserve.access.keys import find_active
from homeserve.access.rules import parse_hours
from homeserve.client.reach import running_daemon
from homeserve.config.load import LoadedConfig
from homeserve.config.model_names import canonical, is_valid
from homeserve.values.errors import UsageError
from homeserve.values.text import inert


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel='Rules ("" lifts one)')


ModelsFlag = Annotated[list[str] | None, _option("--models", "A,B", "The only models that they may use.")]
RulesFlag = Annotated[list[str] | None, _option("--rules", "TEXT", "A prompt that they cannot remove.")]
HoursFlag = Annotated[
    list[str] | None, _option("--hours", "07:00-20:00", "When they may ask, by this box's clock.")
]


def read_rules(
    loaded: LoadedConfig, models: list[str] | None, prompts: list[str] | None, hours: list[str] | None
) -> Rules:
    """Check the flags' values, and return rules in which only those that were given are set.

    Each flag is a list so that, if it is repeated, no value is lost in silence.
    """
    given: dict[str, Any] = {}
    if models:
        given["models"] = _model_names(loaded, ",".join(models).strip())
    if prompts:
        given["prompt"] = _prompt("\n".join(prompts))
    if hours:
        given["hours"] = _hours(", ".join(hours).strip())
    for rule, flag in (("models", "--models"), ("prompt", "--rules"), ("hours", "--hours")):
        if rule in given and not given[rule]:  # it may come from a variable that is not set
            print(f"{flag} is empty, which sets no such rule.", file=sys.stderr)
    return Rules(**given)


def describe_rules(loaded: LoadedConfig, name: str) -> list[str]:
    """The lines that tell the owner which rules now hold for a person. There are none if no rule does."""
    key = find_active(KeyStore(loaded.state_dir).read(), name)
    if not key or not (rules := [f"  {inert(rule)}" for rule in key.rules.in_words()]):
        return []
    lines = [f"The rules for {key.name}, which `homeserve key set {key.name}` changes:", *rules]
    if key.rules.hours:
        lines.append(f"It is {datetime.now().astimezone():%H:%M %Z} on this box.")
    if keyless := loaded.settings.listen.keyless_addresses:
        lines.append(f"A device in {', '.join(keyless)} needs no key, and so can ask without these rules.")
    return lines


def _model_names(loaded: LoadedConfig, typed: str) -> tuple[str, ...]:
    if not typed:
        return ()
    wanted = list(filter(None, map(str.strip, typed.split(","))))
    settings = loaded.settings
    known = [*filter(is_valid, [settings.model]), *settings.models, *settings.alias_owners()]
    if not wanted or not {*map(canonical, wanted)} <= {*map(canonical, known)}:
        known.insert(0, _default_name(loaded))
    by_canonical = {canonical(name): name for name in known}
    if unknown := [name for name in wanted or [typed] if canonical(name) not in by_canonical]:
        raise UsageError(
            f"--models names {unknown[0]!r}, which is not in the config. Choose from these, with commas "
            f"between them: {', '.join(by_canonical.values())}."
        )
    return tuple(dict.fromkeys(by_canonical[canonical(name)] for name in wanted))


def _default_name(loaded: LoadedConfig) -> str:
    """The default model's name. The config does not hold it, so finding it may mean reading the model."""
    from homeserve.models.locate import inspect_model  # slow to import

    return running_daemon(loaded).get("model") or inspect_model(loaded.settings.model).name


def _prompt(typed: str) -> str:
    try:
        typed.encode()
    except UnicodeEncodeError:
        raise UsageError("--rules is not UTF-8 text. If it comes from a file, save that as UTF-8.") from None
    return "\n".join(typed.removeprefix("\ufeff").splitlines()).strip()


def _hours(typed: str) -> str | None:
    try:
        return parse_hours(typed) if typed else None
    except ValueError as error:
        raise UsageError(f"--hours is {typed!r}: {error}.") from None
