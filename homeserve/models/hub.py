"""A client for the Hugging Face hub: list a repository's files, and read their sizes and bytes.

It uses plain HTTP, because the hub's own library cannot resume a download that an earlier process began.
"""

import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TypeVar
from urllib.parse import quote

import httpx

from homeserve.config import paths
from homeserve.models.catalog import catalog_names
from homeserve.models.download import Backoff, range_header, read_range
from homeserve.models.errors import HubUnreachableError, MissingFileError, ModelError
from homeserve.models.folders import hugging_face_home
from homeserve.models.progress import Progress
from homeserve.models.reference import HubReference, hub_endpoint, is_safe_file
from homeserve.values.text import format_duration

TIMEOUT = httpx.Timeout(60, connect=10)
MAX_REDIRECTS = 10
T = TypeVar("T")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes", "on")


def read_token() -> str:
    """Read the Hugging Face token from where its own tools keep it. Empty if there is none to send."""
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
    """A session with the hub. It pins each repository to the first commit that it sees.

    The token goes to the hub only: httpx drops it on a redirect to another host.
    """

    def __init__(self, progress: Progress | None = None) -> None:
        self.endpoint, self.token = hub_endpoint(), read_token()
        headers = {"Accept-Encoding": "identity", "User-Agent": "homeserve"}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        self._http = httpx.Client(headers=headers, timeout=TIMEOUT)
        self._progress = progress
        self._commits: dict[str, str] = {}
        self._has_answered = False

    def close(self) -> None:
        self._http.close()

    def list_files(self, reference: HubReference) -> list[str]:
        """List the GGUFs in a repository, by a route that is not paged as `tree` is."""
        url = f"{self.endpoint}/api/models/{reference.repo}/revision/{self._revision(reference)}"

        def ask() -> bytes:
            with self._request("GET", url, reference) as responses:
                return responses[-1].read()

        try:
            listing = json.loads(self.with_retries(ask))
            self._pin_commit(reference, listing.get("sha", ""))
            return sorted(filter(is_safe_file, (file["rfilename"] for file in listing["siblings"])))
        except (ValueError, LookupError, TypeError, AttributeError):
            raise HubUnreachableError(
                f"{self.endpoint} gave no list of files for {reference}. Check HF_ENDPOINT, "
                f"or name the file: hf:{reference.repo}/FILE.gguf"
            ) from None

    def open(self, reference: HubReference) -> "HubFile":
        def ask() -> list[httpx.Response]:
            with self._request("HEAD", self._file_url(reference), reference) as responses:
                return responses

        responses = self.with_retries(ask)
        # The hub describes a large file in its redirect; the storage host's own ETag is not a checksum.
        origin = next((r for r in responses if "x-linked-etag" in r.headers), responses[-1]).headers
        size = origin.get("x-linked-size") or responses[-1].headers.get("content-length", "")
        if not size.isdecimal():
            raise HubUnreachableError(f"{self.endpoint} gave no size for {reference}. Check HF_ENDPOINT.")
        self._pin_commit(reference, origin.get("x-repo-commit", ""))
        etag = (origin.get("x-linked-etag") or origin.get("etag", "")).removeprefix("W/").strip('"')
        from_hub = "x-linked-etag" in origin or len(responses) == 1
        sha256 = etag if from_hub and re.fullmatch(r"[0-9a-f]{64}", etag) else None
        return HubFile(self, reference, int(size), etag, sha256)

    def stream(self, reference: HubReference, offset: int, count: int) -> Iterator[bytes]:
        url = self._file_url(reference)
        with self._request("GET", url, reference, range_header(offset, count)) as responses:
            yield from read_range(responses[-1], offset, count)

    def with_retries(self, ask: Callable[[], T]) -> T:
        """Call `ask`, retrying with backoff. If the hub has never answered, assume no network and fail."""
        backoff = Backoff(self._progress)
        while True:
            try:
                return ask()
            except HubUnreachableError as error:
                if not (self._has_answered and backoff.wait_after(error)):
                    raise

    def _pin_commit(self, reference: HubReference, commit: str) -> None:
        if re.fullmatch("[0-9a-f]{40}", commit):
            self._commits.setdefault(reference.folder, commit)

    def _revision(self, reference: HubReference) -> str:
        return quote(self._commits.get(reference.folder, reference.revision), safe="")

    def _file_url(self, reference: HubReference) -> str:
        return f"{self.endpoint}/{reference.repo}/resolve/{self._revision(reference)}/{quote(reference.file)}"

    @contextmanager
    def _request(
        self, method: str, url: str, reference: HubReference, headers: dict[str, str] | None = None
    ) -> Iterator[list[httpx.Response]]:
        """Send a request and follow redirects. Yields all the responses, the final one last."""
        if _is_on("HF_HUB_OFFLINE"):
            raise HubUnreachableError(
                f"{reference} is not on this machine, and HF_HUB_OFFLINE forbids fetching it. "
                "Unset that variable, or give the path of a GGUF file."
            )
        responses: list[httpx.Response] = []
        host = self.endpoint
        try:
            request: httpx.Request | None = self._http.build_request(method, url, headers=headers)
            while request and len(responses) <= MAX_REDIRECTS:
                if request.url.netloc != httpx.URL(self.endpoint).netloc:
                    host = f"the hub's storage at {request.url.host}"
                responses.append(response := self._http.send(request, stream=True))
                self._has_answered = True
                if method == "HEAD" and "x-linked-size" in response.headers:
                    break  # These headers suffice, and the storage URL may be signed only for GET.
                request = response.next_request
            else:
                if not responses[-1].is_success:
                    raise self._refusal(host, reference, responses[-1])
            yield responses
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise HubUnreachableError(
                f"Cannot reach {host} for {reference}: {str(error).rstrip('.') or 'timed out'}. "
                "Check the network, or give the path of a GGUF file that is already on this machine."
            ) from None
        finally:
            for response in responses:
                response.close()

    def _refusal(self, host: str, reference: HubReference, response: httpx.Response) -> ModelError:
        """Turn a failed response into an error that blames the name, the token, the hub or its storage."""
        status, code = response.status_code, response.headers.get("x-error-code")
        page = f"{self.endpoint}/{reference.repo}"
        if status == 429:
            return self._rate_limit(reference, response.headers)
        if status not in (401, 403, 404) or (host != self.endpoint and not code):
            return HubUnreachableError(
                f"{reference} could not be fetched: {host} answered HTTP {status}. "
                "The fault is there, not in the name or the token. Try again later."
            )
        if code == "RevisionNotFound":
            return ModelError(f"The hub has no such revision of {reference}. See {page}/commits")
        if status == 404 and code != "RepoNotFound":
            return MissingFileError(f"The hub has no {reference}. Check the name against {page}/tree/main")
        remedy = "check that HF_TOKEN is valid and has access" if self.token else "set HF_TOKEN"
        if _is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"):
            remedy = "unset HF_HUB_DISABLE_IMPLICIT_TOKEN, which keeps your token from being sent"
        if code == "GatedRepo":
            return ModelError(f"{reference} is gated. Accept its terms at {page} and {remedy}.")
        if status != 403:  # The hub answers a mistyped repository and a private one alike.
            listed = any(f"hf:{reference.repo}/" in model.reference for model in catalog_names().values())
            cause = "It may have moved, or a mirror may not carry it." if listed else "Check the spelling."
            return ModelError(
                f"The hub shows no repository {reference.repo} (HTTP {status}). {cause} "
                f"If the model is private or gated, accept its terms at {page} and {remedy}."
            )
        stated = response.headers.get("x-error-message", "")[:200].rstrip(".")
        return ModelError(
            f"{self.endpoint} refused {reference} (HTTP 403{f': {stated}' if stated else ''}). "
            f"A proxy or mirror on the way may be blocking it. If not, see {page} and {remedy}."
        )

    def _rate_limit(self, reference: HubReference, headers: httpx.Headers) -> HubUnreachableError:
        stated = re.search(r"\bt=(\d{1,9})", headers.get("ratelimit", ""))
        stated = stated or re.fullmatch(r"(\d{1,9})", headers.get("retry-after", ""))
        wait_s = int(stated[1]) + 1 if stated else None  # The hub rounds down.
        error = HubUnreachableError(
            f"The hub is limiting this address's requests (HTTP 429), so {reference} has to wait. "
            f"Try again {f'in {format_duration(wait_s)}' if wait_s else 'in five minutes'}."
            + ("" if self.token else " The limit is higher with HF_TOKEN set.")
        )
        error.retry_after_s = wait_s
        return error


@dataclass(frozen=True)
class HubFile:
    hub: Hub
    reference: HubReference
    size_bytes: int
    version: str
    """The file's ETag, which changes when its content does."""
    sha256: str | None

    def __str__(self) -> str:
        return str(self.reference)

    @property
    def name(self) -> str:
        return self.reference.name

    def read(self, offset: int, count: int) -> bytes:
        return self.hub.with_retries(lambda: b"".join(self.stream(offset, count)))

    def stream(self, offset: int, count: int) -> Iterator[bytes]:
        """Yield exactly `count` bytes, or raise."""
        if count:
            yield from self.hub.stream(self.reference, offset, count)
