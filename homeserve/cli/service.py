"""`homeserve service`: print, install or uninstall the systemd unit."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from homeserve.access import Gate
from homeserve.cli.options import Flags, takes
from homeserve.config import addresses, paths
from homeserve.service.deployment import Deployment, at_owners_home, read_deployment
from homeserve.service.host import NAME, Scope
from homeserve.service.install import (
    ServiceStep,
    install_command,
    owner_needs_group,
    plan_install,
    plan_uninstall,
    require_control,
)
from homeserve.service.units import render_unit

app = typer.Typer(help="Run homeserve under systemd, from boot.", no_args_is_help=True)

UserFlag = Annotated[bool, typer.Option("--user", help="A service of your own: no root, and no sandbox.")]
DryRunFlag = Annotated[bool, typer.Option("--dry-run", help="List the steps and change nothing.")]
ConfigFlag = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="In place of your own config. The system service gets a copy."),
]


@app.command("print")
def print_unit(user: UserFlag = False, config: ConfigFlag = None) -> None:
    """Print the unit that install would write."""
    with at_owners_home():
        deployment = read_deployment(_scope(user), config)
        print(render_unit(deployment), end="")
    _say_which_config(deployment, config)


@app.command()
def install(user: UserFlag = False, config: ConfigFlag = None, dry_run: DryRunFlag = False) -> None:
    """Install and start the service. Repeat it after an upgrade or a change of model."""
    scope = _scope(user)
    if not dry_run:
        require_control(scope, install_command(scope, config))
    with at_owners_home():
        deployment = read_deployment(scope, config)
        _say_which_config(deployment, config)
        joins_group = scope is Scope.SYSTEM and owner_needs_group()
        _follow(plan_install(deployment, _say), dry_run)
    if dry_run:
        return
    listen = deployment.settings.listen
    print(f"\nhomeserve is running at {addresses.http_url(listen.host, listen.port)}.")
    print(f"Its settings are in {deployment.config_path}.")
    print(f"Its log: {scope.as_typed(*scope.journalctl('-f'))}")
    if joins_group:
        print(f"You have joined the group {NAME}. Log in again before you use the other commands.")


@app.command()
def uninstall(user: UserFlag = False, dry_run: DryRunFlag = False) -> None:
    """Stop and remove the service. Models, keys, history and config stay."""
    scope = _scope(user)
    if not (steps := plan_uninstall(scope)):
        other = "without --user" if user else "with --user"
        print(f"No {scope} service is installed. If you meant the other kind, run this {other}.")
        return
    if not dry_run:
        require_control(scope, install_command(scope, verb="uninstall"))
    _follow(steps, dry_run)
    if dry_run:
        return
    print("\nThe service is removed. Models, keys, history and config are untouched.")
    if scope is Scope.SYSTEM:
        print(f"Commands go on reading {paths.system_config_path()} until you move it away.")


@app.command(hidden=True)
@takes("config")
def check(flags: Flags) -> None:
    """Fail if the daemon would refuse this config. The units run it on every reload."""
    loaded = flags.load(quiet=True)
    Gate(loaded.settings.listen, loaded.state_dir)


def _scope(user: bool) -> Scope:
    return Scope.USER if user else Scope.SYSTEM


def _say(line: str) -> None:
    print(line, flush=True)


def _say_which_config(deployment: Deployment, flag: Path | None) -> None:
    note = ""
    if deployment.adopted_from:
        note = f" (install copies {deployment.adopted_from} there)"
    elif (named := paths.named_config_path(flag)) and named != deployment.config_path:
        note = f" (it exists and is kept, so {named} is not used)"
    print(f"Settings: {deployment.config_path}{note}", file=sys.stderr)


def _follow(steps: list[ServiceStep], dry_run: bool) -> None:
    if dry_run:
        _say("Nothing is changed. A real run would:")
    for step in steps:
        _say(f"- {step.description}")
        if not dry_run:
            step.perform()
