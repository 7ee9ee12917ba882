"""Files on the Hugging Face hub: their addresses, sizes and bytes.

Plain HTTP, because the hub's own library cannot resume a download that an earlier process began.
"""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from urllib.parse import quote

import httpx

from homeserve.config import paths
from homeserve.models.download import range_header, read_range
from homeserve.models.errors import HubUnreachableError, MissingFileError, ModelError
from homeserve.models.folders import hugging_face_home
from homeserve.models.reference import HubReference

DEFAULT_ENDPOINT = "https://huggingface.co"
TIMEOUT = httpx.Timeout(60, connect=10)


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def read_token() -> str:
    """From where the hub's own tools keep it. Empty if there is none, or none that may be sent."""
    if _is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
        return ""
    source = "HF_TOKEN" if os.environ.get("HF_TOKEN") else "HUGGING_FACE_HUB_TOKEN"
    if not (token := os.environ.get(source, "").strip()):
        path = paths.from_variable("HF_TOKEN_PATH") or hugging_face_home() / "token"
        with suppress(OSError):  # a public model needs no token, and a gated one's refusal asks for it
            source, token = str(path), path.read_text(encoding="utf-8-sig", errors="replace").strip()
    token = re.sub("[\r\n]", "", token)
    if not re.fullmatch("[!-~]*", token):
        raise ModelError(f"{source} holds spaces or other characters that no token has. Paste it again.")
    return token


class Hub:
    """One connection pool. The token goes to the hub only: httpx drops it on a redirect to another host."""

    def __init__(self) -> None:
        self.endpoint = (os.environ.get("HF_ENDPOINT") or DEFAULT_ENDPOINT).rstrip("/")
        self.token = read_token()
        headers = {"Accept-Encoding": "identity", "User-Agent": "homeserve"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        self.http = httpx.Client(headers=headers, timeout=TIMEOUT, follow_redirects=True)

    def close(self) -> None:
        self.http.close()

    def open(self, reference: HubReference) -> "HubFile":
        with self.request("HEAD", reference) as response:
            # The hub describes a large file in its redirect; the storage host's own ETag is not a checksum.
            origin = next((r for r in response.history if "x-linked-etag" in r.headers), response).headers
        size = origin.get("x-linked-size") or response.headers.get("content-length", "")
        if not size.isdecimal():
            raise HubUnreachableError(f"{self.endpoint} gave no size for {reference}. Check HF_ENDPOINT.")
        etag = (origin.get("x-linked-etag") or origin.get("etag", "")).removeprefix("W/").strip('"')
        from_hub = "x-linked-etag" in origin or not response.history
        sha256 = etag if from_hub and re.fullmatch(r"[0-9a-f]{64}", etag) else None
        return HubFile(self, reference, int(size), etag, sha256)

    @contextmanager
    def request(
        self, method: str, reference: HubReference, headers: dict[str, str] | None = None
    ) -> Iterator[httpx.Response]:
        if _is_on("HF_HUB_OFFLINE"):
            raise HubUnreachableError(
                f"{reference} is not on this machine, and HF_HUB_OFFLINE forbids fetching it. "
                "Unset that variable, or give the path of a GGUF file."
            )
        url = f"{self.endpoint}/{reference.repo}/resolve/{reference.revision}/{quote(reference.file)}"
        try:
            with self.http.stream(method, url, headers=headers) as response:
                self.check_status(reference, response)
                yield response
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise HubUnreachableError(
                f"Cannot reach {self.endpoint} for {reference}: {str(error).rstrip('.') or 'timed out'}. "
                "Check the network, or give the path of a GGUF file that is already on this machine."
            ) from None

    def check_status(self, reference: HubReference, response: httpx.Response) -> None:
        page = f"{self.endpoint}/{reference.repo}"
        status = response.status_code
        if status == 404:
            raise MissingFileError(f"The hub has no {reference}. Check the name against {page}/tree/main")
        if status in (401, 403):
            # The hub answers a mistyped repository and a private one alike.
            remedy = "check that HF_TOKEN is valid and has access" if self.token else "set HF_TOKEN"
            if _is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
                remedy = "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which keeps your token from being sent"
            raise ModelError(
                f"The hub refused {reference} (HTTP {status}). Check the spelling. If the model is private "
                f"or gated, accept its terms at {page} and {remedy}."
            )
        if not response.is_success:
            raise HubUnreachableError(
                f"{self.endpoint} answered HTTP {status} for {reference}. Try again later."
            )


@dataclass(frozen=True)
class HubFile:
    hub: Hub
    reference: HubReference
    size_bytes: int
    version: str
    """Changes when the content does."""
    sha256: str | None

    def __str__(self) -> str:
        return str(self.reference)

    @property
    def name(self) -> str:
        return self.reference.name

    def read(self, offset: int, count: int) -> bytes:
        return b"".join(self.stream(offset, count))

    def stream(self, offset: int, count: int) -> Iterator[bytes]:
        """Yield exactly `count` bytes, or raise."""
        if count:
            with self.hub.request("GET", self.reference, range_header(offset, count)) as response:
                yield from read_range(response, offset, count)
