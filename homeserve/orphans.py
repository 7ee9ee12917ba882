"""No child process may outlive the one that started it: it would keep a model in memory for nobody."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def die_with_parent(parent_pid: int) -> None:
    """Call first in the child. The kernel kills it when the thread that started it ends, however it ends.

    A closed pipe would not be enough: a child stuck in native code never reads it again.
    """
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent_pid:  # it was gone already
        sys.exit()
