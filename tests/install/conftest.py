"""A mirror on loopback of the hosts that engines come from, and a cache and an engine folder to spoil."""

import hashlib
import io
import platform
import tarfile
import zipfile
from dataclasses import replace
from urllib.parse import quote

import pytest

from homeserve.install import releases
from homeserve.llama.pins import BINDINGS_VERSION
from homeserve.models import download
from tests.support.hub import StandInHub, Storage, serving


class Files(Storage):
    def do_GET(self):
        self.server.hub.asked.append(self.path)
        if self.path[1:] not in self.server.hub.files:
            self.reply(404)
        elif self.server.hub.status and self.command == "GET":
            self.reply(self.server.hub.status)
        else:
            super().do_GET()


class Mirror(StandInHub):
    def __init__(self, folder, monkeypatch):
        super().__init__()
        self.folder, self.monkeypatch, self.asked = folder, monkeypatch, []

    def put(self, address, content):
        (path := self.folder / quote(address, safe="")).write_bytes(content)
        self.files[address] = path
        return hashlib.sha256(content).hexdigest()

    def put_release(self, flavour, files):
        """In the layout of llama.cpp's release workflow, and pinned in place of the real one.

        A file is its bytes, or the name that it links to.
        """
        name = f"llama-{releases.TAG}-bin-ubuntu-{flavour}"
        extras = {"LICENSE": b"MIT", "llama-server": b"a program", "libllama-common.so": b"for the programs"}
        pins = {"sha256": self._put_tar(name, f"llama-{releases.TAG}", files | extras)}
        if "cuda" in flavour:
            runtime = {"libcudart.so.12": b"cudart", "libcublas.so.12": b"cublas"}
            pins["runtime_sha256"] = self._put_tar(f"cudart-{name}", f"cudart-{name}", runtime)
        pinned = [replace(each, **pins) if each.flavour == flavour else each for each in releases.PINNED]
        self.monkeypatch.setattr(releases, "PINNED", pinned)

    def _put_tar(self, name, top, files):
        with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w:gz", compresslevel=1) as archive:
            for file, content in files.items():
                member = tarfile.TarInfo(f"{top}/{file}")
                if isinstance(content, str):
                    member.type, member.linkname, content = tarfile.SYMTYPE, content, b""
                member.size = len(content)
                archive.addfile(member, io.BytesIO(content))
        return self.put(f"releases/{releases.TAG}/{name}.tar.gz", packed.getvalue())

    def put_wheels(self, index, project, versions):
        """`versions` maps each to its wheel's files."""
        links = []
        for version, files in versions.items():
            with zipfile.ZipFile(packed := io.BytesIO(), "w") as wheel:
                for file, content in files.items():
                    wheel.writestr(file, content)
            name = f"{project.replace('-', '_')}-{version}-py3-none-manylinux_2_35_{platform.machine()}.whl"
            sha256 = self.put(f"{index}/{name}", packed.getvalue())
            links.append(f'<a href="../{name}#sha256={sha256}">{name}</a><br>')
        self.put(f"{index}/{project}/", "\n".join(links).encode())

    def put_engine_wheel(self, flavour, libraries):
        files = {f"llama_cpp/lib/{name}": content for name, content in libraries.items()}
        files |= {
            "llama_cpp_python.libs/libggml-base-1a2b.so.1": b"base",
            "lib/libllama.so": b"a second copy",
        }
        self.put_wheels(f"whl/{flavour}", "llama-cpp-python", {"0.3.4": {}, BINDINGS_VERSION: files})


@pytest.fixture
def mirror(monkeypatch, tmp_path):
    (folder := tmp_path / "mirror").mkdir()
    mirror = Mirror(folder, monkeypatch)
    with serving(Files, hub=mirror) as url:
        for name, path in {
            "ENGINE_RELEASES": "releases",
            "ENGINE_INDEX": "whl",
            "PIP_INDEX_URL": "pypi",
        }.items():
            monkeypatch.setenv(name, f"{url}/{path}")
        monkeypatch.setattr("homeserve.install.source.SOURCE_PACKAGE", releases.Link(f"{url}/source.tar.gz"))
        monkeypatch.setattr(download, "RETRY_DELAYS_S", (0.0,))
        yield mirror


@pytest.fixture
def target(monkeypatch, tmp_path, mirror):
    """The folder that the installer fills."""
    for name in ("CMAKE_ARGS", "ENGINE_SOURCE", "CUDACXX", "LD_LIBRARY_PATH"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(tmp_path / "engine"))
    return tmp_path / "engine"
