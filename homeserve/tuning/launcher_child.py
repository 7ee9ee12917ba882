"""Run `homeserve ARGUMENTS` in a process that dies with its parent. Usage: PARENT_PID ARGUMENTS."""

import runpy
import sys

from homeserve.orphans import die_with_parent

if __name__ == "__main__":
    die_with_parent(int(sys.argv.pop(1)))
    runpy.run_module("homeserve", run_name="__main__")
