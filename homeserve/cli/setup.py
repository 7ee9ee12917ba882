"""`homeserve setup`: the wizard, or the same steps with no screen."""

import asyncio
import contextlib
import math
import os
import shlex
import signal
import sys
from collections.abc import Iterable
from typing import Annotated

import psutil
import typer

from homeserve.cli.options import Flags, takes
from homeserve.cli.replay import until_interrupted
from homeserve.hardware import read_machine
from homeserve.install.installed import check_installed
from homeserve.models.locate import STARTER, STARTER_NOTICE
from homeserve.models.progress import terminal_progress
from homeserve.setup.config_proof import ConfigProof
from homeserve.setup.decisions import Setup
from homeserve.setup.next_steps import parting_words
from homeserve.tui.roles import Shade, terminal_console
from homeserve.tuning.capacity import fetch_models
from homeserve.tuning.options import ReplayOptions
from homeserve.tuning.report.terminal import ProgressDisplay, draw_result
from homeserve.values.errors import HomeserveError, UsageError

app = typer.Typer()


@app.command()
@takes("config", "model", "context", "kv_type", "threads")
def setup(
    flags: Flags,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="No screen: measure, prove and save.")] = False,
    prove: Annotated[
        bool, typer.Option("--prove", help="No screen: prove the config as it is, and change only `proof`.")
    ] = False,
    quick: Annotated[
        bool, typer.Option("--quick", help="Replay in under a minute. With --yes, no worst case: unproven.")
    ] = False,
    profile: Annotated[
        str | None, typer.Option("--profile", metavar="NAME", help="solo, household, throughput or cautious.")
    ] = None,
    minutes: Annotated[
        float | None, typer.Option("--minutes", metavar="N", help="Time for the replay's levels. Else 5.")
    ] = None,
    shade: Annotated[Shade, typer.Option("--theme", help="Ctrl+T switches it while running.")] = "dark",
) -> None:
    """Choose a model and prove its limits, step by step. Nothing is written before the last step."""
    if minutes is not None and not (math.isfinite(minutes) and minutes >= 0.01):
        raise UsageError(f"--minutes is {minutes:g}: expected a number of at least 0.01.")
    if prove:
        if flags.overrides or quick or profile or minutes:
            raise UsageError(
                "--prove tests the config as it stands, so it takes only --config. Edit the file first."
            )
        _prove(flags)
        return
    if not (yes or (sys.stdin.isatty() and sys.stdout.isatty())):
        raise UsageError("The wizard needs a terminal. Use `ssh -t`, or `homeserve setup --yes` for none.")
    decisions = Setup(
        flags.config, {**flags.overrides, "profile": profile}, ReplayOptions(quick=quick, minutes=minutes)
    )
    if yes:
        _unattended(decisions)
    else:
        _guided(decisions, shade)


def _unattended(decisions: Setup) -> None:
    print(f"Settings: {decisions.path}{'' if decisions.loaded.path else ' (new)'}", file=sys.stderr)
    settings = decisions.settings
    if problem := check_installed(settings.device, read_machine()).problem:
        raise HomeserveError(problem)
    caveat = decisions.check_box_is_free()
    with terminal_progress() as progress:
        fetch_models(settings, progress)
    decisions.use_box(decisions.read_box(settings.model))
    decisions.read_history()
    tuning = decisions.new_tuning()
    with contextlib.closing(ProgressDisplay()) as decisions.on_progress:
        if not asyncio.run(until_interrupted(tuning.run())):
            print("Interrupted. Nothing was saved.", file=sys.stderr)
            raise typer.Exit(128 + signal.SIGINT)
    result = tuning.result
    result.notes += filter(None, [caveat, *(decisions.habits.sentences() if decisions.habits else ())])
    terminal_console().print(draw_result(result), end="\n\n")
    assert result.recommendation is not None
    try:
        decisions.chosen = decisions.choose(result.recommendation.slots)
    except HomeserveError as error:
        raise HomeserveError(f"{error} Nothing was saved. Choose a smaller model.") from None
    backup = decisions.draft().save()
    print("\n".join(parting_words(decisions, backup)), flush=True)
    for warning in _warnings(decisions):
        print(f"Warning: {warning}", file=sys.stderr)


def _prove(flags: Flags) -> None:
    with terminal_progress() as progress:
        proving = ConfigProof(flags.load(), progress)
    with contextlib.closing(ProgressDisplay()) as display:
        if not asyncio.run(until_interrupted(proving.run(display))):
            print("Interrupted. Nothing was saved.", file=sys.stderr)
            raise typer.Exit(128 + signal.SIGINT)
    print("\n".join(proving.save()))


def _warnings(decisions: Setup) -> Iterable[str]:
    assert decisions.chosen is not None
    if decisions.chosen.keeps_up is False:
        yield "This box misses the latency targets with this model. The limits saved are the best safe ones."
    if not decisions.chosen.proven:
        again = " Run this without --quick to prove them." if decisions.options.quick else ""
        yield f"The limits are unproven: they have not passed the worst case.{again}"
    if decisions.settings.model == STARTER:
        yield STARTER_NOTICE


def _guided(decisions: Setup, shade: Shade) -> None:
    from homeserve.tui.wizard.app import WizardApp  # Textual is slow to import

    wizard = WizardApp(decisions, shade)
    try:
        command = wizard.run(mouse=False)  # which leaves the terminal's own selecting and copying alone
    finally:
        # A thread that was left behind may still be waiting for a dry run or a conversion.
        for child in psutil.Process().children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
    print("\n".join(parting_words(decisions, wizard.backup)) if wizard.saved else "Nothing was saved.")
    if command:
        print(f"\n$ {shlex.join(command)}", flush=True)
        try:
            os.execvp(command[0], command)
        except OSError as error:
            raise HomeserveError(f"Cannot run {command[0]}: {error.strerror}.") from None
    raise typer.Exit(wizard.return_code or 0)
