"""Read graphics cards from sysfs, which unlike any library also lists a card whose driver has not loaded."""

import functools
import re
from pathlib import Path

from homeserve.hardware.host import read_number, read_text
from homeserve.hardware.readings import Card, Vendor

# Other makers' display chips, in server boards and virtual machines, cannot run a model.
_VENDORS: dict[str, tuple[Vendor, str]] = {
    "0x10de": ("nvidia", "NVIDIA"),
    "0x1002": ("amd", "AMD"),
    "0x8086": ("intel", "Intel"),
}
_DISPLAY_CLASS = "0x03"
_KEPT_FOR_GUESTS = ("vfio-pci", "pci-stub")
_INTEL_CARDS = ("0x490", "0x4f8", "0x56", "0x0bd", "0xe2")  # device ids: DG1, Arc A (two), Max, Arc B


def read_pci_cards(root: Path) -> list[Card]:
    return [
        _read_card(root, device)
        for device in sorted(root.glob("sys/bus/pci/devices/*"))
        if read_text(device / "class").startswith(_DISPLAY_CLASS)
        and read_text(device / "vendor") in _VENDORS
        and _driver(device) not in _KEPT_FOR_GUESTS
    ]


def _driver(device: Path) -> str | None:
    return link.readlink().name if (link := device / "driver").is_symlink() else None


def _read_card(root: Path, device: Path) -> Card:
    vendor_id, device_id = read_text(device / "vendor"), read_text(device / "device")
    vendor, maker = _VENDORS[vendor_id]
    product = read_text(device / "product_name") or _listed_name(root, vendor_id[2:], device_id[2:])
    total = read_number(
        device / "mem_info_vram_total", device / "tile0/physical_vram_size_bytes", device / "lmem_total_bytes"
    )
    used = read_number(device / "mem_info_vram_used")
    sensors = next(device.glob("hwmon/hwmon*"), device)

    def scaled(divisor: float, *names: str) -> float | None:
        value = read_number(*(sensors / name for name in names))
        return None if value is None else value / divisor

    return Card(
        name=f"{maker} {(product or 'graphics card').removeprefix(f'{maker} ')}",
        vendor=vendor,
        pci_address=device.name,
        unified=_is_integrated(vendor, device, sensors, total),
        compute_units=_compute_units(root, device.name) if vendor == "amd" else None,
        problem=None if _driver(device) else f"No driver is loaded for it. Install {maker}'s, then reboot.",
        total_bytes=total,
        used_bytes=used,
        free_bytes=None if total is None or used is None else total - used,
        load_percent=read_number(device / "gpu_busy_percent"),
        temperature_c=scaled(1e3, "temp1_input"),
        power_w=scaled(1e6, "power1_average", "power1_input"),
        power_limit_w=scaled(1e6, "power1_cap"),
    )


def _is_integrated(vendor: Vendor, device: Path, sensors: Path, total_bytes: int | None) -> bool:
    if vendor == "intel":
        # The bus number cannot tell, since a virtual machine puts a card on any bus.
        return not (total_bytes or read_text(device / "device").startswith(_INTEL_CARDS))
    if vendor == "amd":
        # amdgpu gives only an APU a northbridge voltage, and only a card these facts about its memory.
        # A chip that shows neither is taken for an APU, so that it cannot stop a CPU-only box from serving.
        own_memory = any((device / name).exists() for name in ("mem_busy_percent", "mem_info_vram_vendor"))
        return (sensors / "in1_input").exists() or not own_memory
    return False


def _compute_units(root: Path, address: str) -> int | None:
    """Read an AMD GPU's compute units from amdgpu's topology, which is there even without ROCm."""
    domain, bus, slot, function = (int(part, 16) for part in re.split("[:.]", address))
    for node in root.glob("sys/class/kfd/kfd/topology/nodes/*/properties"):
        facts = {name: int(value) for name, value in re.findall(r"(\w+) (\d+)", read_text(node))}
        place = (facts.get("domain", 0), facts.get("location_id"))
        if place == (domain, bus << 8 | slot << 3 | function) and facts.get("simd_per_cu"):
            return facts.get("simd_count", 0) // facts["simd_per_cu"]
    return None


@functools.cache
def _listed_name(root: Path, vendor_id: str, device_id: str) -> str | None:
    """Look a card up in the system's PCI database, whose entries read "Navi 22 [Radeon RX 6700 XT]"."""
    database = read_text(root / "usr/share/misc/pci.ids") or read_text(root / "usr/share/hwdata/pci.ids")
    entry = re.search(
        rf"^{vendor_id} .*\n(?:[\t#].*\n)*?\t{device_id} +(?:.*\[)?([^]\n]+)", database, re.MULTILINE
    )
    return entry[1] if entry else None
