"""Pack the GPU check for a box with no network. There: tar -xf gpu-check.tar.gz && gpu-check/run.sh"""

import argparse
import importlib.metadata
import io
import platform
import re
import shlex
import subprocess
import sys
import tarfile
import tempfile
import tomllib
from collections.abc import Collection, Iterator
from contextlib import closing
from pathlib import Path
from typing import get_args

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks.gpu_check.commands import REVISION_FILE, read_revision
from homeserve.install.cache import cache_folder
from homeserve.install.candidate import Engine, is_engine_library
from homeserve.install.source import fetch_source, write_trimmed
from homeserve.install.system import say
from homeserve.install.web import Web
from homeserve.values.errors import HomeserveError
from tests.support.daemon import ROOT

TOP = "gpu-check"
_BINDINGS = "llama-cpp-python"
_NEEDED_BY_GPU_TESTS = {"hypothesis", "pytest"}
_GLIBCS = range(17, 32)  # pip matches a wheel's glibc exactly; llguidance needs the last


def locked_requirements(python: str) -> dict[str, str]:
    """By name, each with its checksums. pip would judge their markers by the Python that runs it."""
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text())["dependency-groups"]["dev"]
    pruned = [f"--prune={name}" for name in {Requirement(tool).name for tool in tools} - _NEEDED_BY_GPU_TESTS]
    export = ["export", "--frozen", "--no-emit-project", "--no-header", "--no-annotate", *pruned]
    lines = _run([Path(sys.executable).with_name("uv"), *export]).replace("\\\n", "").splitlines()
    there = {"python_version": python, "python_full_version": f"{python}.0"}
    found = {}
    for line in lines:
        text, flag, hashes = line.partition("--hash")
        locked = Requirement(text)
        if locked.name != _BINDINGS and (not locked.marker or locked.marker.evaluate(there)):
            found[str(canonicalize_name(locked.name))] = f"{locked.name}{locked.specifier} {flag}{hashes}"
    return found


def download_wheels(requirements: Collection[str], python: str, folder: Path) -> None:
    if not requirements:
        return
    (listed := folder.with_suffix(".txt")).write_text("\n".join(requirements))
    systems = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in _GLIBCS)]
    target = [f"--python-version={python}", *(f"--platform={name}_{platform.machine()}" for name in systems)]
    flags = ["--quiet", "--no-deps", "--only-binary=:all:", "--requirement", str(listed), f"--dest={folder}"]
    _run([sys.executable, "-m", "pip", "download", *flags, *target])


def pack_engine(engine: Path, out: Path) -> None:
    """From a folder of libraries, or an archive of one, such as an earlier run left."""
    if engine.is_dir():
        names = [path.name for path in engine.iterdir()]
    elif engine.is_file() and tarfile.is_tarfile(engine):
        with tarfile.open(engine) as archive:
            names = [name.removeprefix("./") for name in archive.getnames()]
    else:
        names = []
    if "libllama.so" not in names:
        raise HomeserveError(
            f"--built is {engine}: expected a folder that holds libllama.so, or a tar archive of its files."
        )
    if engine.is_file():
        out.write_bytes(engine.read_bytes())
        return
    with tarfile.open(out, "w:xz", preset=3) as archive:
        for name in names:
            if is_engine_library(name) or name.endswith(".json"):
                archive.add(engine / name, name)


def _pack_source(engine: Engine, out: Path) -> None:
    cache_folder().mkdir(parents=True, exist_ok=True)
    with closing(Web()) as web:
        write_trimmed(fetch_source(web, cache_folder()), engine, out)


def _tree() -> Iterator[tuple[str, Path]]:
    for name in _run(["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]).split("\0"):
        if (ROOT / name).is_file():
            yield f"tree/{name}", ROOT / name


def _packages_without_wheels() -> Iterator[tuple[str, Path]]:
    """The bindings, and the metadata in which both their version and ours are looked up."""
    for package in (_BINDINGS, "homeserve"):
        for file in importlib.metadata.files(package) or ():
            if file.name == "METADATA" or (file.suffix == ".py" and file.parts[0] == "llama_cpp"):
                yield f"site/{file}", Path(file.locate())


def pack(out: Path, python: str, engine: Engine, built: Path | None, without: Collection[str]) -> None:
    locked = locked_requirements(python)
    left_out = sorted(locked.keys() & {str(canonicalize_name(name)) for name in without})
    with tempfile.TemporaryDirectory(prefix="homeserve-") as name:
        folder = Path(name)
        if built:
            pack_engine(built, folder / "engine.tar.xz")
        else:
            _pack_source(engine, folder / "source.tar.gz")
        say(f"Fetching wheels for Python {python}. Left out: {', '.join(left_out) or 'none'}.")
        download_wheels(
            [line for name, line in locked.items() if name not in left_out], python, folder / "wheels"
        )
        facts = {"python": python, "engine": engine, "left_out": " ".join(left_out)}
        texts = {
            "packed.env": "".join(f"packed_{name}={shlex.quote(value)}\n" for name, value in facts.items()),
            f"tree/{REVISION_FILE}": read_revision(),
        }
        files = [
            ("run.sh", Path(__file__).with_name("run.sh")),
            *_tree(),
            *_packages_without_wheels(),
            *(
                (str(path.relative_to(folder)), path)
                for path in (*folder.glob("*.tar.*"), *folder.glob("wheels/*"))
            ),
        ]
        out.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(partial := out.with_name(f"{out.name}.part"), "w:gz", dereference=True) as archive:
            for name, path in files:
                archive.add(path, f"{TOP}/{name}", filter=_ownerless)
            for name, text in texts.items():
                (member := tarfile.TarInfo(f"{TOP}/{name}")).size = len(text.encode())
                archive.addfile(member, io.BytesIO(text.encode()))
        partial.replace(out)


def _ownerless(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def _run(command: list[str | Path]) -> str:
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    if done.returncode:
        last_error = "\n".join(done.stderr.strip().splitlines()[-3:])
        raise HomeserveError(f"`{shlex.join(map(str, command[:4]))}` failed:\n{last_error}")
    return done.stdout


def _python_version(text: str) -> str:
    if not (found := re.fullmatch(r"3\.(\d+)(\.\d+)?", text)) or int(found[1]) < 11:
        raise argparse.ArgumentTypeError(f"expected 3.11 or a later version, not {text!r}")
    return f"3.{found[1]}"


def main() -> None:
    parser = argparse.ArgumentParser("gpu-check-offline", description=__doc__)
    add = parser.add_argument
    add(
        "--python",
        type=_python_version,
        default=platform.python_version(),
        help="that box's; else this one's",
    )
    add("--engine", choices=get_args(Engine), default="cuda", help="to compile there; else cuda")
    add("--built", type=Path, metavar="PATH", help="carry this engine, a folder or an archive, and no source")
    add("--without", default="", metavar="NAMES", help="packages that the box has, such as numpy,pytest")
    add("--out", type=Path, default=Path("dist/gpu-check.tar.gz"), help="else dist/gpu-check.tar.gz")
    arguments = parser.parse_args()
    out, built = arguments.out.expanduser(), arguments.built and arguments.built.expanduser()
    try:
        pack(out, arguments.python, arguments.engine, built, arguments.without.replace(",", " ").split())
    except (HomeserveError, OSError, EOFError, tarfile.TarError) as error:
        sys.exit(str(error))
    say(f"Wrote {out}, {out.stat().st_size / 1e6:.1f} MB. On the other box:")
    say(f"  tar -xf {out.name} && {TOP}/run.sh")


if __name__ == "__main__":
    main()
