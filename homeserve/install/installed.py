"""The installed engine: its record (`engine.json`, beside the libraries), and the check that it works."""

from dataclasses import replace

from homeserve.hardware import Machine
from homeserve.hardware.build import engine_folder
from homeserve.hardware.device import choose_device
from homeserve.install.record import read_record
from homeserve.llama.check import Check, check_engine
from homeserve.values.engine import Placement
from homeserve.values.errors import HomeserveError

REPAIR = "`homeserve engine install` replaces it."


def check_installed(device: str, machine: Machine) -> Check:
    """Check the installed engine's files, then compute on `device`. Raise ConfigError if that is invalid."""
    choice = choose_device(device, machine)
    record = read_record(engine_folder())
    if record and (damage := record.damage(engine_folder())):
        return Check(problem=f"The installed engine is damaged or out of date. {damage} {REPAIR}")
    try:
        check = check_engine(Placement(gpu=choice.gpu, cards=choice.names))
    except HomeserveError as error:
        return Check(problem=str(error))
    if check.ok:  # even if no card was detected: the engine may find one that our readings miss
        return check
    if check.lacked_memory:
        return replace(check, problem=describe_full_card(check))
    return replace(check, problem=choice.problem or f"The installed engine fails. {check.problem} {REPAIR}")


def describe_full_card(check: Check) -> str:
    return (
        f"There is too little free memory to check the engine. {check.problem} Stop the daemon, or whatever "
        "else holds the card, and try again."
    )
