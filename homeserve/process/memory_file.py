"""A file that lives in RAM alone, which a child can be handed and which outlives it."""

import ctypes
import os

_MFD_CLOEXEC = 1


def memory_file(name: str) -> int:
    """Create a file in RAM and return its descriptor. Uses libc, as some Pythons lack `os.memfd_create`."""
    if (file := int(ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC))) < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file
