"""Real CMake and a real compiler, on a project of one line in llama.cpp's place."""

import io
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import tomllib
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest

from homeserve.install import source, toolchain
from homeserve.install.box import Box
from homeserve.install.candidate import InstallRequest
from homeserve.install.installer import install_engine
from homeserve.install.system import UnavailableError
from homeserve.install.web import Web
from homeserve.llama.check import Check
from homeserve.llama.pins import BINDINGS_VERSION
from homeserve.values.errors import HomeserveError
from tests.support.boxes import box
from tests.support.daemon import PATIENCE_S, ROOT
from tests.support.waiting import wait_until_ended

PROJECT = """cmake_minimum_required(VERSION 3.21)
project(stand_in C)
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${CMAKE_BINARY_DIR}/bin)
add_library(llama src/llama.c)
add_library(mtmd src/llama.c)
"""
needs_cmake = pytest.mark.skipif(not (shutil.which("cmake") and shutil.which("cc")), reason="no cmake or cc")


def write_package(path, files):
    with tarfile.open(path, "w:gz") as package:
        for name, text in files.items():
            member = tarfile.TarInfo(f"llama_cpp_python-{BINDINGS_VERSION}/vendor/llama.cpp/{name}")
            member.size = len(text)
            package.addfile(member, io.BytesIO(text.encode()))
    return path


def write_program(folder, name, output):
    (folder / name).write_text(f"#!/bin/sh\necho '{output}'\n")
    (folder / name).chmod(0o755)


def test_the_pins_are_those_of_the_lock_file():
    packages = tomllib.loads((Path(__file__).parents[2] / "uv.lock").read_text())["package"]
    [locked] = [package["sdist"] for package in packages if package["name"] == "llama-cpp-python"]
    assert (locked["url"], locked["hash"][7:]) == (source.SOURCE_PACKAGE.url, source.SOURCE_PACKAGE.sha256)
    assert version("llama-cpp-python") == BINDINGS_VERSION


@needs_cmake
def test_a_local_source_compiles_with_no_network_and_a_failure_names_its_cause(
    mirror, target, tmp_path, monkeypatch, capsys
):
    files = {"CMakeLists.txt": PROJECT, "src/llama.c": "int answer(void) { return ANSWER; }"}
    monkeypatch.setenv("ENGINE_SOURCE", str(write_package(tmp_path / "source.tar.gz", files)))
    monkeypatch.setattr("homeserve.install.installer.check_engine", lambda *_: Check())
    with pytest.raises(HomeserveError, match="No CPU engine"):
        install_engine(InstallRequest(), Box(box()))
    assert "llama.c:1:27: error:" in capsys.readouterr().err

    assert install_engine(InstallRequest(cmake_args="-DCMAKE_C_FLAGS=-DANSWER=42"), Box(box())).changed
    assert "Compiled in 0 min" in capsys.readouterr().err and mirror.asked == []
    assert b"\0$ORIGIN\0" in (target / "libllama.so").read_bytes()

    (target / "libllama.so").unlink()  # the repair keeps the owner's flags, and comes from the cache
    assert install_engine(InstallRequest(), Box(box())).changed
    assert "Compiling" not in capsys.readouterr().err


@needs_cmake
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGKILL])
def test_stopping_the_command_stops_the_compile(target, tmp_path, monkeypatch, stop):
    os.mkfifo(begun := tmp_path / "begun")
    project = (
        "cmake_minimum_required(VERSION 3.21)\nproject(slow NONE)\n"
        f'add_custom_target(slow ALL sh -c "echo > {begun} && sleep 600" VERBATIM)\n'
    )
    package = write_package(tmp_path / "source.tar.gz", {"CMakeLists.txt": project})
    monkeypatch.setenv("ENGINE_SOURCE", str(package))
    with subprocess.Popen(
        [sys.executable, "-m", "homeserve", "engine", "install", "cpu"], cwd=ROOT
    ) as command:
        subprocess.run(["cat", begun], check=True, timeout=PATIENCE_S)
        compiling = psutil.Process(command.pid).children(recursive=True)
        command.send_signal(stop)
    assert len(compiling) >= 3
    wait_until_ended(compiling)


@needs_cmake
def test_a_cuda_engine_finds_its_toolkit_with_no_variable(target, tmp_path, monkeypatch):
    project = (
        PROJECT
        + """add_library(ggml-cuda src/llama.c)
set(CUDA_cudart_LIBRARY /opt/cuda/lib64/libcudart.so CACHE FILEPATH "")
"""
    )
    files = {"CMakeLists.txt": project, "src/llama.c": "int answer;"}
    monkeypatch.setenv("ENGINE_SOURCE", str(write_package(tmp_path / "source.tar.gz", files)))
    monkeypatch.setattr("homeserve.install.installer.check_engine", lambda *_: Check())
    monkeypatch.setattr(toolchain, "find_compilers", lambda *_: {})
    install_engine(InstallRequest("cuda", no_device=True), Box(box()))
    assert b"\0$ORIGIN:/opt/cuda/lib64\0" in (target / "libggml-cuda.so").read_bytes()


def test_a_trimmed_source_holds_one_backend_and_nothing_from_outside(tmp_path):
    kept = ["CMakeLists.txt", "ggml/src/ggml.c", "ggml/src/ggml-cuda/a.cu", "tools/mtmd/mtmd.cpp"]
    dropped = ["common/a.cpp", "tools/server/a.cpp", "ggml/src/ggml-vulkan/a.cpp", "src/../../outside"]
    whole = write_package(tmp_path / "whole.tar.gz", dict.fromkeys(kept + dropped, "text"))
    source.write_trimmed(whole, "cuda", tmp_path / "trimmed.tar.gz")
    source.unpack(tmp_path / "trimmed.tar.gz", "vulkan", tree := tmp_path / "tree")

    found = [str(path.relative_to(tree)) for path in tree.rglob("*") if path.is_file()]
    assert sorted(found) == sorted(set(kept) - {"ggml/src/ggml-cuda/a.cu"})
    with tarfile.open(tmp_path / "trimmed.tar.gz") as trimmed:
        assert len(trimmed.getnames()) == len(kept)


@pytest.mark.parametrize(
    ("content", "words"),
    [(None, "not a file"), (b"text", "not a whole tar"), (bytes(1024), "holds no vendor")],
)
def test_a_source_that_is_none(content, words, target, tmp_path, monkeypatch):
    if content:
        (tmp_path / "source").write_bytes(content)
    monkeypatch.setenv("ENGINE_SOURCE", str(tmp_path / "source"))
    monkeypatch.setattr(toolchain, "find_compilers", lambda *_: {})
    monkeypatch.setattr(toolchain, "find_cmake", lambda *_: "cmake")
    with pytest.raises(HomeserveError, match=words):
        install_engine(InstallRequest(), Box(box()))


@pytest.mark.parametrize(
    ("engine", "programs", "advice"),
    [
        ("cpu", {"apt": "", "c++": None}, "`sudo apt install build-essential`"),
        ("cpu", {"dnf": "", "cc": None}, "`sudo dnf install gcc gcc-c++`"),
        ("vulkan", {"pacman": ""}, "`sudo pacman -S vulkan-headers"),
        ("cuda", {"nvcc": "compute_86 compute_90"}, "compute capability 12.0"),
        ("rocm", {"hipconfig": "5.2.21153-0"}, "ROCm 6.3 or newer, and this box has 5.2"),
    ],
)
def test_a_missing_or_old_tool_is_named_with_the_way_out(engine, programs, advice, tmp_path, monkeypatch):
    for name, output in ({"cc": "", "c++": ""} | programs).items():
        if output is not None:
            write_program(tmp_path, name, output)
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("CC", "CXX", "CUDACXX", "VULKAN_SDK", "CMAKE_PREFIX_PATH"):
        monkeypatch.delenv(name, raising=False)
    with pytest.raises(UnavailableError) as raised:
        toolchain.find_compilers(engine, [(12, 0)], "")
    assert advice in str(raised.value)


def test_cuda_libraries_come_from_the_toolkit_of_the_compiler(tmp_path, monkeypatch):
    (folder := tmp_path / "cuda-12/bin").mkdir(parents=True)
    for name in ("cc", "c++", "nvcc"):
        write_program(folder, name, "compute_61")
    monkeypatch.setattr("os.environ", {"PATH": str(folder), "CUDACXX": str(folder / "nvcc")})
    assert toolchain.find_compilers("cuda", [(6, 1)], "")["CUDAToolkit_ROOT"] == str(folder.parent)


def test_vulkan_headers_that_are_too_old(tmp_path):
    (header := tmp_path / "vulkan/vulkan_core.h").parent.mkdir()
    (tmp_path / "CMakeCache.txt").write_text(f"Vulkan_INCLUDE_DIR:PATH={tmp_path}\n")
    header.write_text("#define VK_HEADER_VERSION 275\n")
    toolchain.require_vulkan_headers(tmp_path)
    header.write_text("#define VK_HEADER_VERSION 239\n")
    with pytest.raises(UnavailableError, match="VULKAN_SDK"):
        toolchain.require_vulkan_headers(tmp_path)


def test_an_old_cmake_is_replaced_by_one_from_pypi(mirror, tmp_path, monkeypatch):
    mirror.put_wheels("pypi", "cmake", {"4.1.2": {"cmake/data/bin/cmake": "#!/bin/sh\necho fetched"}})
    write_program(tmp_path, "cmake", "cmake version 3.16.3")
    monkeypatch.setenv("PATH", str(tmp_path))
    (folder := tmp_path / "cache").mkdir()
    assert subprocess.check_output([toolchain.find_cmake(Web(), folder)]) == b"fetched\n"
