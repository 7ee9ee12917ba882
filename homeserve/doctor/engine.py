"""Does the engine compute on the configured device, and is the card's driver fit for it?"""

from collections.abc import Iterator

from homeserve.config.settings import Settings
from homeserve.doctor.findings import Finding, failure, note, ok, warning
from homeserve.hardware import Machine
from homeserve.hardware.build import describe_build
from homeserve.hardware.device import choose_device
from homeserve.hardware.drivers import mesa_version
from homeserve.install.installed import check_installed
from homeserve.sizing.estimate import Estimate
from homeserve.values.errors import HomeserveError

OLDEST_GOOD_MESA = (24, 1)
"""The oldest Mesa that gets no warning. Debian 12's lacks RDNA 3's matrix instructions, and Strix Halo."""


def check_engine(settings: Settings, machine: Machine, sized: Estimate | None) -> Finding:
    try:
        choice = choose_device(settings.device, machine)
    except HomeserveError as error:
        return failure("engine", str(error))
    check = check_installed(settings.device, machine)
    if check.lacked_memory:
        return warning("engine", str(check.problem))
    if problem := check.problem or " ".join(sized.planner.notes if sized else ()):
        return failure("engine", problem)
    if check.warning:
        return warning("engine", check.warning)
    if not choice.gpu and (unused := [card.name for card in machine.cards if not card.unified]):
        return note(
            "engine", f"`device: cpu` leaves the {unused[0]} unused.", "Set `device: auto` to use it."
        )
    return ok("engine", f"A {describe_build(machine)} build, which computes correctly on {check.devices}.")


def check_mesa(settings: Settings, machine: Machine) -> Iterator[Finding]:
    cards = [card for card in machine.cards if card.vendor in ("amd", "intel")]
    if not cards or "vulkan" not in machine.backends or settings.device.strip().lower() == "cpu":
        return
    if (found := mesa_version()) and found < OLDEST_GOOD_MESA:
        yield warning(
            "engine",
            f"Mesa {found[0]}.{found[1]} drives the {cards[0].name}. It reads prompts slowly on recent "
            "cards, and does not know the newest.",
            f"Install Mesa {OLDEST_GOOD_MESA[0]}.{OLDEST_GOOD_MESA[1]} or newer. On Debian 12: "
            "`sudo apt install -t bookworm-backports mesa-vulkan-drivers`.",
        )
