"""Check a GPU driver's user-space side: device permissions, Vulkan drivers and environment variables."""

import grp
import os
import re
from pathlib import Path

from homeserve.config.image import in_image
from homeserve.hardware.readings import Card, GpuBackend

_VARIABLE_PREFIXES = ("HSA_", "HIP_", "ROCR_", "RADV_", "MESA_VK_", "VK_", "GGML_")
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
_VULKAN_DRIVER_VARIABLES = ("VK_DRIVER_FILES", "VK_ICD_FILENAMES", "VK_ADD_DRIVER_FILES")
_VULKAN_DRIVERS = {  # the words in their manifests' names, and the package that has them
    "amd": (("radeon", "amd"), "mesa-vulkan-drivers (on Arch, vulkan-radeon)"),
    "intel": (("intel",), "mesa-vulkan-drivers (on Arch, vulkan-intel)"),
    "nvidia": (("nvidia", "nouveau"), "nvidia-vulkan-icd (on Ubuntu, the libnvidia-gl of your driver)"),
}


def find_obstacles(card: Card, root: Path) -> tuple[tuple[GpuBackend, str], ...]:
    """For each backend, say what stops this process from using the card. llama.cpp would just see no card."""
    node = None
    if card.vendor != "nvidia":  # NVIDIA's device nodes are open to everyone
        listed = next(root.glob(f"sys/bus/pci/devices/{card.pci_address}/drm/renderD*"), None)
        node = listed and _access_problem(root, f"/dev/dri/{listed.name}")
    found: dict[GpuBackend, str | None] = {"vulkan": node or _missing_vulkan_driver(card, root)}
    if card.vendor == "amd":
        found["rocm"] = node or _access_problem(root, "/dev/kfd")
    return tuple((backend, obstacle) for backend, obstacle in found.items() if obstacle)


def _access_problem(root: Path, node: str) -> str | None:
    """Say why this user cannot open a device node, and the fix. A desktop login can where ssh cannot."""
    if os.access(path := root / node.lstrip("/"), os.R_OK | os.W_OK):
        return None
    try:
        group = grp.getgrgid(gid := path.stat().st_gid).gr_name
    except OSError:
        return f"There is no {node} here. A container needs `--device {node}`."
    except KeyError:
        group = None
    if group is None or in_image():  # in a container, group names do not match the host's ids
        return f"This user may not open {node}. A container needs `--group-add {gid}`."
    if group == "root":  # nobody should join that
        return f"Only root may open {node}. Give it to the group render with a udev rule, and join that."
    return (
        f"This user may not open {node}. Run `sudo usermod -aG {group} $USER`, then log in again; a user's "
        "service needs a reboot."
    )


def _missing_vulkan_driver(card: Card, root: Path) -> str | None:
    if card.vendor not in _VULKAN_DRIVERS or any(map(os.environ.get, _VULKAN_DRIVER_VARIABLES)):
        return None
    makers, package = _VULKAN_DRIVERS[card.vendor]
    named = (os.environ.get(name, "") for name in ("XDG_DATA_DIRS", "XDG_CONFIG_DIRS"))
    folders = ":".join([*named, "/etc:/etc/xdg:/usr/local/share:/usr/share:/run/opengl-driver/share"])
    for folder in filter(None, folders.split(":")):
        for manifest in (root / folder.lstrip("/")).glob("vulkan/icd.d/*.json"):
            if any(maker in manifest.name for maker in makers):
                return None
    return f"Its Vulkan driver is not installed. The package is {package}."


def driver_variables() -> dict[str, str]:
    """This process's environment variables that change what a GPU's driver or backend does."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if value and (name in _VARIABLES or name.startswith(_VARIABLE_PREFIXES))
    }


def mesa_version(root: Path = Path("/")) -> tuple[int, int] | None:
    """Read the version of Mesa's Vulkan driver for AMD or Intel from its file, without running it."""
    for pattern in ("usr/lib*/libvulkan_{}.so", "usr/lib/*/libvulkan_{}.so"):
        for library in (path for name in ("radeon", "intel") for path in root.glob(pattern.format(name))):
            if found := re.search(rb"Mesa (\d+)\.(\d+)\.\d", library.read_bytes()):
                return int(found[1]), int(found[2])
    return None
