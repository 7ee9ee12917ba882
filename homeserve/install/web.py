"""The installer's HTTP client: download files, and list the wheels in a package index."""

import html
import os
import platform
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

import httpx

from homeserve.install.system import UnavailableError
from homeserve.models.download import download_files, range_header, read_range
from homeserve.models.errors import ChecksumError, UnreachableError
from homeserve.models.progress import terminal_progress

PYPI = "https://pypi.org/simple"
ASKING_TIMEOUT = httpx.Timeout(8, connect=3)
"""The timeout for a first answer. It is short, since other candidates can be tried."""
TRANSFER_TIMEOUT = httpx.Timeout(60, connect=10)
UNPACKED_PER_PACKED_BYTE = 2


@dataclass(frozen=True, slots=True)
class Link:
    url: str
    sha256: str | None = None

    @property
    def name(self) -> str:
        return Path(unquote(urlsplit(self.url).path)).name


class Web:
    """An HTTP client that remembers unreachable hosts, so that it waits for each only once."""

    def __init__(self) -> None:
        headers = {"Accept-Encoding": "identity", "User-Agent": "homeserve"}
        self.http = httpx.Client(headers=headers, follow_redirects=True)
        self._silent: dict[str, str] = {}

    def close(self) -> None:
        self.http.close()

    def download(self, links: Sequence[Link], folder: Path, label: str) -> list[Path]:
        """Download the files that `folder` lacks, and return the paths of all.

        A broken transfer does not raise UnavailableError, since resuming it beats trying another engine.
        """
        if files := [self._open(link) for link in links if not (folder / link.name).exists()]:
            room_bytes = UNPACKED_PER_PACKED_BYTE * sum(file.size_bytes for file in files)
            try:
                with terminal_progress() as progress:
                    download_files(files, folder, f"Downloading {label}", progress, room_bytes)
            except ChecksumError as error:
                raise UnavailableError(str(error)) from None
        return [folder / link.name for link in links]

    def wheels(self, index: str, project: str) -> dict[tuple[int, ...], Link]:
        """Return the links to a project's wheels for this box, by version, without pre-releases."""
        page = self._ask("GET", f"{index.rstrip('/')}/{project}/")
        suited = rf"\w+-(\d+(?:\.\d+)*)-(?:py2\.)?py3-none-(?:[\w.]*linux\w*_{platform.machine()}|any)\.whl"
        found = {}
        for href, rest in re.findall(r"""<a [^>]*?href=["']([^"']+)["']([^>]*)>""", page.text):
            url, _, sha256 = urljoin(str(page.url), html.unescape(href)).partition("#sha256=")
            link = Link(url, sha256 or None)
            wheel = re.fullmatch(suited, link.name)
            if wheel and "musllinux" not in link.name and "data-yanked" not in rest:
                found[tuple(map(int, wheel[1].split(".")))] = link
        return found

    def newest_on_pypi(self, project: str, at_most: tuple[int, ...]) -> Link:
        """Return the newest wheel whose version begins with at most `at_most`: (12, 4) admits 12.4.127."""
        wheels = self.wheels(os.environ.get("PIP_INDEX_URL") or PYPI, project)
        if not (versions := [version for version in wheels if version[: len(at_most)] <= at_most]):
            raise UnavailableError(f"PyPI has no {project} that suits this box.")
        return wheels[max(versions)]

    def _open(self, link: Link) -> "WebFile":
        headers = self._ask("HEAD", link.url).headers
        if not (size := headers.get("content-length", "")).isdecimal():
            raise UnavailableError(f"{_host(link.url)} gave no size for {link.name}.")
        return WebFile(self.http, link, int(size), link.sha256 or headers.get("etag", ""))

    def _ask(self, method: str, url: str) -> httpx.Response:
        if (host := _host(url)) in self._silent:
            raise UnavailableError(self._silent[host])
        try:
            with _reaching(url):
                response = self.http.request(method, url, timeout=ASKING_TIMEOUT)
        except UnreachableError as error:
            self._silent[host] = str(error)
            raise UnavailableError(str(error)) from None
        if response.status_code == 404:
            raise UnavailableError(f"It is not published on {host}.")
        if not response.is_success:
            raise UnavailableError(f"{host} answered HTTP {response.status_code}.")
        return response


@dataclass(frozen=True)
class WebFile:
    http: httpx.Client
    link: Link
    size_bytes: int
    version: str

    def __str__(self) -> str:
        return self.name

    @property
    def name(self) -> str:
        return self.link.name

    @property
    def sha256(self) -> str | None:
        return self.link.sha256

    def stream(self, offset: int, count: int) -> Iterator[bytes]:
        url, headers = self.link.url, range_header(offset, count)
        with _reaching(url), self.http.stream("GET", url, headers=headers, timeout=TRANSFER_TIMEOUT) as reply:
            if not reply.is_success:
                raise UnreachableError(f"{_host(url)} answered HTTP {reply.status_code}.")
            yield from read_range(reply, offset, count)


def _host(url: str) -> str:
    """Return a URL's host, without any user name or password."""
    return url.split("://")[-1].split("/")[0].rpartition("@")[2] or url


@contextmanager
def _reaching(url: str) -> Iterator[None]:
    try:
        yield
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = str(error).rstrip(".") or "timed out"
        raise UnreachableError(f"Cannot reach {_host(url)}: {cause}.") from None
