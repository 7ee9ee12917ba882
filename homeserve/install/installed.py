"""Is the installed engine fit to serve? Each problem comes with its way out."""

from dataclasses import replace

from homeserve.engine.check import Check, check_engine
from homeserve.hardware import Machine
from homeserve.hardware.build import engine_folder
from homeserve.hardware.device import choose_device
from homeserve.install.record import read_record
from homeserve.values.errors import HomeserveError
from homeserve.values.geometry import Placement

REPAIR = "`homeserve engine install` replaces it."


def check_installed(device: str, machine: Machine) -> Check:
    """Raises ConfigError if `device` makes no sense."""
    choice = choose_device(device, machine)
    record = read_record(engine_folder())
    if record and (damage := record.damage(engine_folder())):
        return Check(problem=f"The installed engine is damaged or out of date. {damage} {REPAIR}")
    try:
        check = check_engine(Placement(gpu=choice.gpu, cards=choice.names))
    except HomeserveError as error:
        return Check(problem=str(error))
    if check.ok:  # the engine has the last word: it may use a card that the box's own readings miss
        return check
    return replace(check, problem=choice.problem or f"The installed engine fails. {check.problem} {REPAIR}")
