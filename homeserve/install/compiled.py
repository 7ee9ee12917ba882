"""Compile the libraries that homeserve loads, and nothing else. An interrupted compile carries on."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from homeserve.config.units import MIB
from homeserve.install import source, toolchain
from homeserve.install.box import Box
from homeserve.install.cache import cache_folder
from homeserve.install.candidate import Candidate, Engine, InstallRequest, engine_name, is_engine_library
from homeserve.install.releases import CUDA_THAT_UNPACKS_KERNELS
from homeserve.install.system import UnavailableError, describe_cpu, say
from homeserve.install.web import Web
from homeserve.models.download import lock_folder
from homeserve.models.progress import ProgressLines
from homeserve.orphans import process_group
from homeserve.values.errors import UsageError
from homeserve.values.text import counted

JOB_BYTES = 1536 * MIB
REPORT_EVERY_S = 60
_FLAGS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DBUILD_SHARED_LIBS=ON",
    # The libraries find each other wherever they are put, and a toolkit's with no LD_LIBRARY_PATH.
    "-DCMAKE_INSTALL_RPATH=$ORIGIN",
    "-DCMAKE_INSTALL_RPATH_USE_LINK_PATH=ON",
    "-DCMAKE_BUILD_WITH_INSTALL_RPATH=ON",
    "-DGGML_RPC=ON",
    "-DGGML_RPC_RDMA=OFF",
    "-DLLAMA_BUILD_MTMD=ON",
    "-DMTMD_VIDEO=OFF",  # it would hand unknown bytes to ffmpeg
    *(f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TOOLS", "TESTS", "EXAMPLES", "SERVER", "APP")),
)
_ENGINE_FLAGS: dict[Engine, tuple[str, ...]] = {
    "cpu": (),
    "cuda": ("-DGGML_CUDA=ON", "-DGGML_CUDA_NCCL=OFF"),
    "rocm": ("-DGGML_HIP=ON",),
    "vulkan": ("-DGGML_VULKAN=ON",),
}
_PORTABLE_FLAGS = ("-DGGML_NATIVE=OFF", "-DGGML_BACKEND_DL=ON", "-DGGML_CPU_ALL_VARIANTS=ON")


def compiled_candidate(engine: Engine, request: InstallRequest, box: Box, web: Web) -> Candidate:
    flags = cmake_flags(engine, request, box)
    facts = [*flags, str(box.glibc), box.architecture if request.portable else describe_cpu()]
    if engine == "rocm":
        facts += [card.name for card in box.cards(engine)]
    if archive := source.local_source():
        facts.append(hashlib.sha256(archive.read_bytes()).hexdigest())
    name = f"compiled-{engine}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:12]}"
    title = f"a {engine_name(engine)} build compiled here"
    return Candidate(engine, "compiled", name, title, partial(_compile, engine, request, box, web))


def cmake_flags(engine: Engine, request: InstallRequest, box: Box) -> list[str]:
    """Return the flags for CMake. The owner's CMAKE_ARGS come last, so they win."""
    flags = [*_FLAGS, *_ENGINE_FLAGS[engine]]
    if request.portable:
        flags += _PORTABLE_FLAGS
    elif engine == "cuda" and box.capabilities:
        targets = ";".join(f"{major}{minor}-real" for major, minor in box.capabilities)
        flags.append(f"-DCMAKE_CUDA_ARCHITECTURES={targets}")
    if engine == "cuda" and box.cuda and box.cuda < CUDA_THAT_UNPACKS_KERNELS:
        flags.append("-DGGML_CUDA_COMPRESSION_MODE=default")
    try:
        return [*flags, *shlex.split(request.cmake_args)]
    except ValueError as error:
        raise UsageError(f"CMAKE_ARGS cannot be read: {error}. It is {request.cmake_args!r}.") from None


def _compile(
    engine: Engine, request: InstallRequest, box: Box, web: Web, libraries: Path, work: Path
) -> None:
    variables = toolchain.find_compilers(engine, box.capabilities, request.cmake_args)
    tree, build, log = work / "llama.cpp", work / "build", work.with_name("compile.log")
    with lock_folder(shared := cache_folder(), ProgressLines(), "engine"):
        cmake, generator = toolchain.find_cmake(web, shared), toolchain.generator_flags(web, shared)
        if not tree.exists():
            source.unpack(source.fetch_source(web, shared), engine, tree)
    jobs = _count_jobs(box)
    say(f"Compiling the {engine_name(engine)} engine, {counted(jobs, 'job')} at a time. Log: {log}")
    began_s = time.monotonic()
    log.write_text("")
    try:
        _run([cmake, "-S", tree, "-B", build, *generator, *cmake_flags(engine, request, box)], variables, log)
    except UnavailableError:
        shutil.rmtree(build, ignore_errors=True)  # CMake would remember what it failed to find
        raise
    if engine == "cuda" and "CMAKE_INSTALL_RPATH" not in request.cmake_args:
        folders = ";".join(["$ORIGIN", *toolchain.cuda_library_folders(build)])
        _run([cmake, f"-DCMAKE_INSTALL_RPATH={folders}", build], variables, log)
    if engine == "vulkan":
        toolchain.require_vulkan_headers(build)
    _run([cmake, "--build", build, "--parallel", str(jobs)], variables, log)
    minutes, seconds = divmod(round(time.monotonic() - began_s), 60)
    say(f"Compiled in {minutes} min {seconds} s.")
    for path in (build / "bin").iterdir():
        if is_engine_library(path.name):
            shutil.copy(path, libraries, follow_symlinks=False)


def _count_jobs(box: Box) -> int:
    if (named := os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL", "")).isdecimal() and int(named):
        return int(named)
    return max(1, min(box.machine.cpu.cores or 1, (box.machine.ram.free_bytes or 0) // JOB_BYTES))


def _run(command: Sequence[str | Path], variables: Mapping[str, str], log: Path) -> None:
    # Compilers write large files, and /tmp is often in RAM.
    environment = {**os.environ, "TMPDIR": str(log.with_name("work")), **variables}
    with log.open("a") as output, process_group() as group:
        process = subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            env=environment,
            process_group=group,
        )
        while process.returncode is None:
            try:
                process.wait(REPORT_EVERY_S)
            except subprocess.TimeoutExpired:
                marks = re.findall(r"^\[ *(\d+/\d+|\d+%)\]", log.read_text(errors="replace"), re.MULTILINE)
                say(f"  still compiling: {marks[-1] if marks else 'starting'}")
    if process.returncode:
        raise UnavailableError(f"Compiling failed:\n    {_causes(log)}\n  The whole log is {log}")


def _causes(log: Path) -> str:
    lines = [line.strip()[:200] for line in log.read_text(errors="replace").splitlines() if line.strip()]
    first = next((n for n, line in enumerate(lines) if re.search(r"error:|CMake Error|Killed", line)), None)
    return "\n    ".join(lines[-5:] if first is None else lines[first : first + 5])
