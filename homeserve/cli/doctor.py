"""`homeserve doctor`: run the checks and print their findings."""

import json
from collections.abc import Iterator
from typing import Annotated

import typer
from rich.console import Console
from rich.text import Text

from homeserve.cli.options import (
    SERVER_FLAGS,
    SETTINGS_FLAGS,
    WITH_URL,
    Flags,
    JsonFlag,
    decimal,
    refuse_unused,
    takes,
)
from homeserve.client import Endpoint
from homeserve.doctor.examine import examine, examine_remote
from homeserve.doctor.findings import Finding, Severity, failure
from homeserve.tui.roles import terminal_console
from homeserve.values.errors import ConfigError, UsageError
from homeserve.values.text import counted, inert

app = typer.Typer()

_MARGIN = 14
_MARKS: dict[Severity, tuple[str, str]] = {
    "ok": ("✓", "good"),
    "note": ("·", "accent"),
    "warning": ("!", "warn"),
    "failure": ("✗", "bad"),
}


@app.command()
@takes(*SETTINGS_FLAGS, *SERVER_FLAGS)
def doctor(
    flags: Flags,
    hours: Annotated[
        float | None, typer.Option(metavar="N", parser=decimal, help="How much history to draw on. Else 24.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Check the set-up, and explain slow or refused requests. Changes nothing. Exits 1 on a failure."""
    if hours is not None and not hours > 0:
        raise UsageError(f"--hours is {hours:g}: expected a number above 0.")
    console = terminal_console()
    findings = []
    for finding in _examine(flags, hours):
        findings.append(finding)
        if not as_json:
            _print(console, finding)
    failed = [finding.check for finding in findings if finding.level == "failure"]
    if as_json:
        print(json.dumps({"ok": not failed, "findings": [each.model_dump() for each in findings]}, indent=2))
    else:
        warnings = sum(finding.level == "warning" for finding in findings)
        tally = f"{counted(len(failed), 'failure')}, {counted(warnings, 'warning')}."
        console.print(Text(f"\n{tally if failed or warnings else 'Nothing is wrong.'}", "bold"))
    if failed:
        raise typer.Exit(ConfigError.exit_code if "config" in failed else 1)


def _examine(flags: Flags, hours: float | None) -> Iterator[Finding]:
    if flags.url:
        refuse_unused(WITH_URL, hours=hours)
        return examine_remote(flags.endpoint())
    try:
        loaded = flags.load(quiet=True)
    except ConfigError as error:
        return iter(
            [failure("config", str(error), "Mend that, and run the doctor again for the other checks.")]
        )
    return examine(loaded, Endpoint.local(loaded, flags.api_key), hours or 24)


def _print(console: Console, finding: Finding) -> None:
    mark, role = _MARKS[finding.level]
    text = Text("\n".join(map(inert, finding.message.splitlines())))
    for fix in finding.fixes:
        text.append(f"\n→ {fix}", "" if finding.level == "note" else role)
    text.highlight_regex(r"`[^`]+`", "bold")
    margin = Text(f"{mark} {finding.check}".ljust(_MARGIN), role)
    for line in text.wrap(console, max(20, console.width - _MARGIN), overflow="fold"):
        line.rstrip()
        console.print(Text.assemble(margin, line))
        margin = Text(" " * _MARGIN)
