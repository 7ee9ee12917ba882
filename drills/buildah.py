"""Build the image and run containers from it where no container engine runs, with buildah in a chroot.

A chroot shares the host's network and processes. So each container listens on loopback, and gets a process
namespace from `unshare`, in which the image's entry point is PID 1. `nsenter` stands in for `docker exec`.
"""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import psutil

from homeserve.llama.pins import BINDINGS_VERSION

PROJECT = Path(__file__).parents[1]
PATIENCE_S = 900
Found = TypeVar("Found")


class Image:
    """Everything lies in `work`, buildah's storage too."""

    def __init__(self, work: Path) -> None:
        self.work = work
        storage = (f"--root={work}/storage", f"--runroot={work}/run", "--storage-driver=vfs")
        self.command = ("buildah", *storage)

    def buildah(self, *arguments: str | Path) -> str:
        return subprocess.check_output([*self.command, *arguments], text=True).strip()

    def build(self, engine: Path | None) -> None:
        """`engine` is a portable build, put in the installer's cache in place of the download."""
        self.buildah("rm", "--all")
        self.buildah("rmi", "--all", "--force")
        self._make_base()
        cache = self.work / "engines"
        shutil.rmtree(cache, ignore_errors=True)
        cache.mkdir()
        if engine:
            shutil.copytree(engine, cache / BINDINGS_VERSION / "release-x64/lib", symlinks=True)
        mirrors = [
            f"--build-arg={name}" for name in ("PIP_INDEX_URL", "ENGINE_RELEASES") if name in os.environ
        ]
        options = ["--isolation=chroot", "--format=docker", "--build-arg=BASE=localhost/base", *mirrors]
        options += [f"--volume={cache}:/root/.cache/homeserve/engines", "--tag=homeserve"]
        subprocess.run([*self.command, "build", *options, PROJECT], check=True)

    def _make_base(self) -> None:
        tree = self.work / "debian"
        if not tree.exists():
            mirror = os.environ.get("DEBIAN_MIRROR", "http://deb.debian.org/debian")
            partial = tree.with_suffix(".part")
            shutil.rmtree(partial, ignore_errors=True)
            subprocess.run(["debootstrap", "--variant=minbase", "trixie", partial, mirror], check=True)
            partial.rename(tree)
        base = self.buildah("from", "scratch")
        self.buildah("add", base, tree, "/")
        if authorities := os.environ.get("SSL_CERT_FILE"):  # a mirror may have one of its own
            self.buildah("copy", base, authorities, "/usr/local/share/ca-certificates/host.crt")
        self.buildah(
            "config", "--env=PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", base
        )
        self.buildah("commit", "--quiet", "--rm", base, "base")

    def config(self) -> dict[str, Any]:
        return dict(json.loads(self.buildah("inspect", "--type=image", "homeserve"))["Docker"]["config"])

    @contextmanager
    def container(
        self, user: str, mounts: Sequence[str], variables: Mapping[str, str]
    ) -> Iterator["Container"]:
        """A new one each time, so only the mounts carry anything over."""
        name, config = self.buildah("from", "--pull=false", "homeserve"), self.config()
        self.buildah("config", "--volume=/data-", name)  # or buildah mounts the image's own in its place
        uid, gid = user.split(":")
        options = ["--isolation=chroot", "--user=0", "--cap-add=CAP_SYS_ADMIN"]  # for `unshare` alone
        options += [f"--volume={mount}" for mount in mounts]
        options += [f"--env={key}={value}" for key, value in variables.items()]
        options += ["--env=HOMESERVE_HOST=127.0.0.1"]
        isolate = ("unshare", "--pid", "--fork", "--kill-child", "--mount-proc")
        become = ("setpriv", f"--reuid={uid}", f"--regid={gid}", "--clear-groups", "--inh-caps=-all")
        command = [*self.command, "run", *options, name, "--", *isolate, *become]
        container = Container([*command, *config["Entrypoint"], *config["Cmd"]], self.work / "log", user)
        try:
            yield container
        finally:
            container.kill()
            self.buildah("rm", name)


class Container:
    def __init__(self, command: Sequence[str], log_path: Path, user: str) -> None:
        self._log_path, self._user = log_path, user
        with log_path.open("wb") as log:
            self._process = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def log(self) -> str:
        return self._log_path.read_text(errors="replace")

    def wait_for(self, condition: Callable[[], Found | None]) -> Found:
        deadline = time.monotonic() + PATIENCE_S
        while not (found := condition()):
            if self._process.poll() is not None or time.monotonic() > deadline:
                raise SystemExit(f"The container ended or stalled. Its log:\n{self.log()}")
            time.sleep(0.2)
        return found

    def wait_ready(self) -> None:
        self.wait_for(lambda: "Ready: " in self.log())

    def init(self) -> psutil.Process:
        family = psutil.Process(self._process.pid).children(recursive=True)
        return next(process for process in family if process.name() == "unshare").children()[0]

    def exec_options(self, *command: str) -> dict[str, Any]:
        """For `subprocess`: as the container's user, with its variables."""
        init, (uid, gid) = self.init(), self._user.split(":")
        enter = (f"--target={init.pid}", "--pid", "--mount", "--root", "--wd", f"-S{uid}", f"-G{gid}")
        return {"args": ["nsenter", *enter, *command], "env": init.environ() | {"TERM": "xterm"}}

    def exec(self, *command: str) -> tuple[int, str]:
        """The exit status, and all that it printed."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(**self.exec_options(*command), **pipes, text=True, timeout=PATIENCE_S)  # type: ignore[call-overload]
        return done.returncode, done.stdout

    def exit_status(self) -> int:
        return self._process.wait(PATIENCE_S)

    def stop(self) -> int:
        """As `docker stop` does: SIGTERM to PID 1, and SIGKILL after 10 s."""
        init = self.init()
        init.terminate()
        if psutil.wait_procs([init], timeout=10)[1]:
            init.kill()
        return self.exit_status()

    def kill(self) -> None:
        if self._process.poll() is None:
            with suppress(StopIteration, IndexError, psutil.NoSuchProcess):
                self.init().kill()
            self.exit_status()
