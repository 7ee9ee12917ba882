"""Interpret the `device` setting: whether a GPU is expected, and which cards to use."""

import re
from dataclasses import dataclass

from homeserve.hardware.build import card_problem, describe_build, suits
from homeserve.hardware.readings import Card, Machine
from homeserve.values.errors import ConfigError

_PCI_ADDRESS = re.compile(r"(?:(?:0000)?([0-9a-f]{4}):)?([0-9a-f]{2}:[0-9a-f]{2}\.[0-7])", re.IGNORECASE)
_ENGINE_NAME = re.compile(r"(?:cuda|rocm|vulkan|sycl|mtl)\d+", re.IGNORECASE)
_WITHOUT = "To run without a GPU, set `device: cpu`."


@dataclass(frozen=True, slots=True)
class DeviceChoice:
    gpu: bool
    """A GPU is expected, whether or not one is there yet."""
    names: tuple[str, ...] = ()
    """The cards asked for, as the engine will look them up. Empty means every card."""
    cards: tuple[Card, ...] = ()
    """The chosen cards that are present in this box."""
    problem: str | None = None
    """Why the expected GPU cannot be used now, with the fix. It is no error: a driver may yet load."""


def choose_device(device: str, machine: Machine) -> DeviceChoice:
    if (word := device.strip().lower()) == "cpu":
        return DeviceChoice(gpu=False)
    if word == "auto":
        return _choose_automatically(machine)
    names = tuple(dict.fromkeys(_engine_name(name.strip(), machine) for name in device.split(",")))
    found = {name: _find_card(name, machine) for name in names}
    cards = tuple(card for card in found.values() if card)
    absent = [name for name, card in found.items() if card is None and not _ENGINE_NAME.fullmatch(name)]
    if absent or not (machine.cards or machine.backends):
        choices = ", ".join(f"{card.pci_address} ({card.name})" for card in machine.cards) or "none"
        problem = f"`device` names the card {(absent or names)[0]}, but this box has {choices}. {_WITHOUT}"
        return DeviceChoice(True, names, cards, problem)
    # Only llama.cpp knows which card a name like CUDA0 means. On a CPU build, any card shows the problem.
    suspects = cards or (() if machine.backends else machine.cards)
    return DeviceChoice(True, names, cards, _first_problem(suspects, machine))


def _choose_automatically(machine: Machine) -> DeviceChoice:
    discrete = tuple(card for card in machine.cards if not card.unified)
    if not discrete and not machine.backends:
        return DeviceChoice(gpu=False)
    # Like llama.cpp, take an integrated GPU only when there is no discrete one.
    candidates = discrete or tuple(card for card in machine.cards if suits(card, machine))
    usable = tuple(card for card in candidates if card_problem(card, machine) is None)
    cards = usable or candidates
    # Name the cards if llama.cpp would otherwise use one that was rejected here, or an integrated GPU in
    # place of a card whose driver is missing.
    names: tuple[str, ...] = ()
    stand_in = discrete and "vulkan" in machine.backends and any(card.unified for card in machine.cards)
    if stand_in or cards != candidates:
        names = tuple(card.pci_address for card in cards if card.pci_address)
    if usable:
        return DeviceChoice(True, names, cards)
    unseen = (
        f"The installed engine is a {describe_build(machine)} build, so a GPU is expected, but none is "
        f"found. Check that its driver is loaded. {_WITHOUT}"
    )
    return DeviceChoice(True, names, cards, _first_problem(cards, machine) or unseen)


def _first_problem(cards: tuple[Card, ...], machine: Machine) -> str | None:
    problems = (card_problem(card, machine) for card in cards)
    return next((f"{problem} {_WITHOUT}" for problem in problems if problem), None)


def _engine_name(name: str, machine: Machine) -> str:
    if address := _PCI_ADDRESS.fullmatch(name):
        return f"{address[1] or '0000'}:{address[2]}".lower()
    if name.isdecimal():
        # CUDA counts its fastest card first. An address means the same card to every library.
        card = _find_card(name, machine)
        return card.pci_address if card and card.pci_address else name
    if _ENGINE_NAME.fullmatch(name):
        return name
    raise ConfigError(
        f"`device` cannot be {name!r}. Use `auto`, `cpu`, or cards separated by commas, each a PCI address "
        "(0000:01:00.0), a number counted from 0, or llama.cpp's name for it (CUDA0)."
    )


def _find_card(name: str, machine: Machine) -> Card | None:
    if name.isdecimal():
        cards = [card for card in machine.cards if not card.unified] or machine.cards
        return cards[int(name)] if int(name) < len(cards) else None
    return next((card for card in machine.cards if card.pci_address == name), None)
