"""A real `homeserve lend` of this box's CPU. To llama.cpp it is a device that is not the host."""

import re
import subprocess
import sys
import time

import psutil

from tests.support.daemon import PATIENCE_S, ROOT


class Lender:
    def __init__(self, folder):
        self._config, self._log = folder / "lender.yaml", folder / "lender.log"
        self._config.write_text("device: cpu\nthreads: 1\n")
        self.port = 0
        self.start()

    @property
    def address(self):
        return f"127.0.0.1:{self.port}"

    @property
    def server(self):
        """The child that computes."""
        (child,) = psutil.Process(self.process.pid).children()
        return child

    def start(self):
        command = [sys.executable, "-m", "homeserve", "lend", "--config", self._config, f"--port={self.port}"]
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(command, cwd=ROOT, stderr=log)
        self.port = int(self.wait_for_log(r"Lending the CPU on \S+:(\d+)\n")[1])

    def wait_for_log(self, pattern):
        deadline = time.monotonic() + PATIENCE_S
        while not (found := re.search(pattern, self.log())):
            assert self.process.poll() is None and time.monotonic() < deadline, self.log()
            time.sleep(0.02)
        return found

    def log(self):
        return self._log.read_text()

    def stop(self):
        self.process.terminate()
        return self.process.wait(PATIENCE_S)
