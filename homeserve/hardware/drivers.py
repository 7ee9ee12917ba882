"""The part of a GPU's driver that lives outside the kernel."""

import os
import re
from pathlib import Path

_VARIABLE_PREFIXES = ("HSA_", "HIP_", "ROCR_", "RADV_", "MESA_VK_", "VK_", "GGML_")
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def driver_variables() -> dict[str, str]:
    """Those of this process that change what a GPU's driver or backend does."""
    return {
        name: value
        for name, value in sorted(os.environ.items())
        if value and (name in _VARIABLES or name.startswith(_VARIABLE_PREFIXES))
    }


def mesa_version(root: Path = Path("/")) -> tuple[int, int] | None:
    """Of its Vulkan drivers for AMD and Intel, read without running them."""
    for pattern in ("usr/lib*/libvulkan_{}.so", "usr/lib/*/libvulkan_{}.so"):
        for library in (path for name in ("radeon", "intel") for path in root.glob(pattern.format(name))):
            if found := re.search(rb"Mesa (\d+)\.(\d+)\.\d", library.read_bytes()):
                return int(found[1]), int(found[2])
    return None
