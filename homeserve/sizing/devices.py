"""The memories that an engine would use, and how much of each is free."""

from collections.abc import Sequence
from dataclasses import replace

from homeserve.config.units import GIB
from homeserve.hardware import Card, Machine
from homeserve.hardware.device import DeviceChoice
from homeserve.sizing.allocation import CONTEXT_BYTES
from homeserve.values.engine import HOST, Device, Held

_DRIVER_RESERVE = 0.03  # of a card's memory, which no program can have
_LARGEST_CONTEXT_BYTES = GIB  # a larger difference is another program's doing


def host_device(machine: Machine) -> Device:
    label = "RAM within the cgroup's limit" if machine.ram.limited else "RAM"
    return Device(HOST, label, machine.ram.total_bytes, machine.ram.free_bytes)


def usable_bytes(total_bytes: int) -> int:
    """What a card of this size has free while nothing uses it."""
    return round(total_bytes * (1 - _DRIVER_RESERVE))


def planned_cards(vram_bytes: Sequence[int]) -> tuple[Device, ...]:
    labels = [f"Planned card {n}" for n in range(len(vram_bytes))] if vram_bytes[1:] else ["Planned card"]
    return tuple(Device(f"GPU{n}", labels[n], size, usable_bytes(size)) for n, size in enumerate(vram_bytes))


def expected_cards(choice: DeviceChoice) -> tuple[Device, ...]:
    """Going by the drivers alone. A card that is expected and not there has no readings."""
    if choice.gpu and len(choice.cards) < max(1, len(choice.names)):
        labels = [f"Card {name}" for name in choice.names] or ["GPU"]
        return tuple(Device(f"GPU{index}", label) for index, label in enumerate(labels))
    return tuple(
        Device(f"GPU{index}", card.name, unified=True, set_aside_bytes=card.free_bytes or 0)
        if card.unified
        else Device(f"GPU{index}", card.name, card.total_bytes, card.free_bytes)
        for index, card in enumerate(choice.cards)
    )


def expected_lent(addresses: Sequence[str], held: Held) -> tuple[Device, ...]:
    """A lender answers one borrower at a time, so what a running daemon borrows can only be asked of it."""
    return tuple(
        device
        for index, address in enumerate(addresses)
        for device in [lent for lent in held.devices if lent.lender == address]
        or [Device(f"RPC{index}", f"Lent by {address}", context_bytes=0, lender=address)]
    )


def with_driver_readings(found: Sequence[Device], machine: Machine) -> tuple[Device, ...]:
    drivers = {card.pci_address: card for card in machine.cards if card.pci_address}
    return tuple(_combine(device, drivers.get(device.pci_address or "")) for device in found)


def _combine(device: Device, driver: Card | None) -> Device:
    """llama.cpp reads a card with its own context already made, so the two readings differ by that."""
    if driver and (device.unified or driver.unified):
        return replace(device, unified=True, set_aside_bytes=driver.free_bytes or 0, context_bytes=0)
    if driver is None or driver.free_bytes is None:
        return replace(device, context_bytes=0)
    taken = driver.free_bytes - (device.free_bytes or 0)
    return replace(
        device,
        total_bytes=driver.total_bytes,
        free_bytes=driver.free_bytes,
        context_bytes=taken if 0 <= taken <= _LARGEST_CONTEXT_BYTES else None,
    )


def released_host(host: Device, cards: Sequence[Device], held: Held) -> Device:
    """As it would be with a running daemon stopped."""
    shared = sum(card.unified for card in cards) and sum(_card_bytes(held, cards).values())
    return _with_more_free(host, held.ram_bytes + shared)


def released_cards(cards: Sequence[Device], held: Held) -> tuple[Device, ...]:
    """A lent device's reading already dates from before the daemon loaded."""
    freed = _card_bytes(held, cards)
    return tuple(card if card.lender else _with_more_free(card, freed.get(card.name, 0)) for card in cards)


def _card_bytes(held: Held, cards: Sequence[Device]) -> dict[str, int]:
    """Until llama.cpp has named the cards, they can only be paired with its allocations in order."""
    elsewhere = {HOST, *(device.name for device in held.devices if device.lender)}
    sizes: dict[str, list[int]] = {}  # one for each process, and each has a context of its own
    for each in held.allocations:
        if each.device not in elsewhere:
            sizes.setdefault(each.device, []).append(each.total_bytes)
    local = [card for card in cards if not card.lender]
    names = [card.name for card in local] if sizes.keys() & {card.name for card in local} else sorted(sizes)
    return {
        card.name: sum(sizes[name])
        + len(sizes[name]) * (CONTEXT_BYTES if card.context_bytes is None else card.context_bytes)
        for card, name in zip(local, names, strict=False)
        if name in sizes
    }


def _with_more_free(device: Device, more_bytes: int) -> Device:
    if device.free_bytes is None or device.total_bytes is None:
        return device
    return replace(device, free_bytes=min(device.total_bytes, device.free_bytes + more_bytes))
