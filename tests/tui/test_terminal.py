import os
import pty
import select
import subprocess
import sys

from tests.support.waiting import wait_for


def test_the_dashboard_works_in_a_terminal_that_reports_no_size():
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "homeserve", "top"]
    top, drawn = subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs), bytearray()

    def read():
        if select.select([ours], [], [], 0)[0]:
            drawn.extend(os.read(ours, 65536))
        return drawn

    try:
        wait_for(lambda: b"unreachable" in read())
        os.write(ours, b"q")
        wait_for(lambda: read() and top.poll() is not None)
        assert top.returncode == 0
    finally:
        top.kill()
        top.wait()
        os.close(ours)
        os.close(theirs)
