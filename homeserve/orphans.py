"""What a process must not leave behind when it dies: running children, and a core dump."""

import ctypes
import os
import resource
import signal
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent_pid: int) -> None:
    """Call first in the child. The kernel kills it when the thread that started it ends, however it ends.

    A closed pipe would not be enough: a child stuck in native code never reads it again.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # it was gone already
        sys.exit()


@contextmanager
def process_group() -> Iterator[int]:
    """Give a process group whose members get SIGTERM when the block ends or this process dies.

    It is for other people's programs, such as CMake, whose own children must end too. A shell leads the
    group, and signals it once our end of its pipe has closed.
    """
    command = ["/bin/sh", "-c", "read -r _; kill 0"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0) as leader:
        yield leader.pid


def forbid_core_dumps() -> None:
    """Keep a crash of this process, or of its children, from writing people's conversations to the disk.

    The limit is 1 byte, since Linux ignores a limit of 0 when it pipes dumps to a program such as apport.
    """
    _, hard_bytes = resource.getrlimit(resource.RLIMIT_CORE)
    limit_bytes = 1 if hard_bytes else 0
    resource.setrlimit(resource.RLIMIT_CORE, (limit_bytes, limit_bytes))
