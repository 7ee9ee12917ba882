"""Bring `.venv` up to date: the locked packages, then the engine. With nothing to do, return at once.

This runs on a bare Python, before any package is there. `--check` has the engine checked and repaired even
so. `--rpc` asks for one that can lend a device, as the tests do.
"""

import fcntl
import hashlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from homeserve.install.system import VENV, describe_cpu, say
from homeserve.orphans import die_with_parent
from homeserve.values.errors import HomeserveError

ENGINES = ("auto", "cpu", "cuda", "rocm", "vulkan")
UV = "uv>=0.13"
BINDINGS_ONLY = "--config-settings-package=llama-cpp-python:wheel.cmake=false"
"""The package's Python files, without its compile."""


def install(checkout: Path, engine: str, cmake_args: str, *, check: bool = False, rpc: bool = False) -> None:
    """`engine` and `cmake_args` are empty unless the owner has just given them."""
    if engine not in ("", *ENGINES):
        raise HomeserveError(f"ENGINE cannot be {engine!r}. Choose one of: {', '.join(ENGINES)}.")
    python, record_path = checkout / ".venv/bin/python", checkout / ".venv/installed.json"
    record, installed = read_json(record_path), read_engine(checkout)
    inputs = digest_inputs(checkout)
    same_place = python.exists() and record.get("place", place(python)) == place(python)
    settled = same_place and record.get("inputs") == inputs and "unfinished" not in record
    if settled and not check and will_do(installed, engine, cmake_args, rpc):
        return

    choice = last_choice(installed or record)
    if not same_place:
        shutil.rmtree(checkout / ".venv", ignore_errors=True)
    if not same_place or record.get("inputs") != inputs:
        install_packages(python)
    if not engine and not read_engine(checkout):  # it went with the old packages, and its record with it
        engine, cmake_args = choice.get("engine", ""), cmake_args or choice.get("cmake_args", "")
    # If what follows fails, the next run finds work to do and goes back to the last engine that worked.
    record = {"place": place(python), "inputs": inputs}
    record_path.write_text(json.dumps(record | choice | {"unfinished": "engine"}))
    install_engine(python, [engine] * bool(engine) + ["--rpc"] * rpc, cmake_args)
    record_path.write_text(json.dumps(record | last_choice(read_engine(checkout))))
    say("The command is .venv/bin/homeserve")


def will_do(installed: Mapping[str, Any], engine: str, cmake_args: str, rpc: bool) -> bool:
    if not installed or (rpc and not installed["rpc"]):
        return False
    if not engine:
        return cmake_args in ("", installed.get("cmake_args"))
    return (engine, cmake_args) == (installed.get("engine"), installed.get("cmake_args", ""))


def last_choice(record: Mapping[str, Any]) -> dict[str, str]:
    """It stands, so that a late driver cannot bring in a CPU engine. Having had no card is no choice."""
    if record.get("automatic") and record.get("engine") == "cpu" and not record.get("cmake_args"):
        return {}
    return {key: record[key] for key in ("engine", "cmake_args") if key in record}


def read_engine(checkout: Path) -> dict[str, Any]:
    """The record that `homeserve engine install` left. Empty if there is no engine."""
    named = os.environ.get("LLAMA_CPP_LIB_PATH")
    for folder in [Path(named)] if named else checkout.glob(".venv/lib/python*/site-packages/llama_cpp/lib"):
        if (folder / "libllama.so").exists():
            older = last_choice(read_json(checkout / ".venv/installed.json"))
            return (read_json(folder / "engine.json") or older) | {
                "rpc": (folder / "libggml-rpc.so").exists()
            }
    return {}


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text()))
    except (OSError, ValueError, TypeError):
        return {}


def place(python: Path) -> str:
    """An environment survives neither a move nor an upgrade of the Python that it links to."""
    return f"{python} -> {python.resolve()}"


def digest_inputs(checkout: Path) -> str:
    files = b"".join((checkout / name).read_bytes() for name in ("pyproject.toml", "uv.lock"))
    return hashlib.sha256(files + describe_cpu().encode()).hexdigest()


def install_packages(python: Path) -> None:
    say("Installing Python packages into .venv, which takes about a minute.")
    environment = python.parent.parent
    if not python.with_name("pip3").exists():
        if importlib.util.find_spec("ensurepip") is None:
            raise HomeserveError(f"homeserve cannot be installed yet. {VENV.missing()}")
        import venv

        venv.create(environment, symlinks=True, with_pip=True)
    run("Installing uv", [python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check", UV])
    # --inexact leaves alone what the lock file does not cover: pip and uv.
    sync = ["sync", "--quiet", "--frozen", "--inexact", BINDINGS_ONLY]
    variables = {"UV_PROJECT_ENVIRONMENT": str(environment), "UV_PYTHON": str(python), "VIRTUAL_ENV": ""}
    run("Installing packages", [python.with_name("uv"), *sync], variables)
    run("Compiling homeserve", [python, "-m", "compileall", "-q", environment.with_name("homeserve")])


def run(what: str, command: Sequence[str | Path], variables: Mapping[str, str] = {}) -> None:
    """Run a command whose own output explains a failure."""
    if exit_code_of(command, variables):
        raise HomeserveError(f"{what} failed, for the reason above. Run make again to carry on from here.")


def install_engine(python: Path, arguments: Sequence[str], cmake_args: str) -> None:
    command = [str(python), "-m", "homeserve", "engine", "install", *arguments]
    if code := exit_code_of(command, {"CMAKE_ARGS": cmake_args}):
        sys.exit(code)  # It has said why.


def exit_code_of(command: Sequence[str | Path], variables: Mapping[str, str]) -> int:
    """Run a command that ends with this script, as when `make` is stopped."""
    environment = {**os.environ, **variables}
    return subprocess.call(command, env=environment, preexec_fn=partial(die_with_parent, os.getpid()))


def main() -> None:
    if sys.version_info < (3, 11):  # noqa: UP036 (PYTHON may name any version)
        sys.exit(f"homeserve needs Python 3.11 or newer, and {sys.executable} is {sys.version.split()[0]}.")
    checkout = Path(__file__).resolve().parent.parent
    engine, cmake_args = os.environ.get("ENGINE", "").lower(), os.environ.get("CMAKE_ARGS", "").strip()
    try:
        with (checkout / "Makefile").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # `make run` and `make test` may start together.
            install(checkout, engine, cmake_args, check="--check" in sys.argv, rpc="--rpc" in sys.argv)
    except (HomeserveError, OSError, subprocess.CalledProcessError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
