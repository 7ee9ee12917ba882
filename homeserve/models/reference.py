"""Parse references to models on Hugging Face: `hf:OWNER/REPO:QUANT`, page URLs and similar forms."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from urllib.parse import parse_qs, quote, unquote

from homeserve.values.errors import ConfigError

MAIN = "main"
# The parts become folder names, so none may be empty, hidden or `..`.
_REPO = r"(?P<repo>\w[\w.-]*/\w[\w.-]*)"
_FILE = r"(?P<file>(?:[^./\0][^/\0]*/)*[^./\0][^/\0]*\.gguf)"
_REVISION = r"(?P<revision>refs/pr/\d+|\w[\w.-]*)"
_QUANT = r"(?P<quant>\w[\w.-]*)"
_SHORT = re.compile(rf"{_REPO}(?:@{_REVISION})?(?:[/:]{_FILE}|:{_QUANT}|/)?", re.IGNORECASE)
_PAGE = re.compile(rf"{_REPO}/(?:blob|resolve|tree)/{_REVISION}(?:/{_FILE}|/{_QUANT})?/?", re.IGNORECASE)
_SCHEME = re.compile(r"hf:(//(models/)?)?", re.IGNORECASE)
_SITE = r"(https?://)?(www\.)?(huggingface|hf)\.co"


@dataclass(frozen=True)
class HubReference:
    repo: str
    file: str = ""
    """Empty while it has yet to be chosen from the repository's files."""
    revision: str = MAIN
    quant: str = ""
    """The quantization to choose the file by. Empty for the default."""

    def __str__(self) -> str:
        revision = "" if self.revision == MAIN else f"@{self.revision}"
        ending = f"/{self.file}" if self.file else f":{self.quant}" if self.quant else ""
        return f"hf:{self.repo}{revision}{ending}"

    @property
    def name(self) -> str:
        return PurePosixPath(self.file).name

    @property
    def folder(self) -> str:
        """Where its repository's files go, under a folder of downloads."""
        return self.repo if self.revision == MAIN else f"{self.repo}@{quote(self.revision, safe='')}"

    def with_file(self, file: str) -> "HubReference":
        return replace(self, file=file, quant="")

    def sibling(self, name: str) -> "HubReference":
        return self.with_file(str(PurePosixPath(self.file).with_name(name)))


def hub_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def is_safe_file(file: str) -> bool:
    """Whether a name that the hub listed is a GGUF's, and stays inside the folder that it is joined to."""
    return re.fullmatch(_FILE, file, re.IGNORECASE) is not None


def parse_reference(text: str) -> HubReference | None:
    """Parse text that is not a path. None if it is no hub reference; ConfigError if a malformed one."""
    if scheme := _SCHEME.match(text):
        rest = text[scheme.end() :]
        match = _SHORT.fullmatch(unquote(rest) if scheme[1] else rest)
    elif site := re.match(rf"({_SITE}|{re.escape(hub_endpoint())})/", text, re.IGNORECASE):
        match = _match_page(text[site.end() :])
    elif re.match("https?://", text, re.IGNORECASE):
        match = None
    elif not (match := _SHORT.fullmatch(text)):
        return None
    if not match:
        raise ConfigError(
            f"{text} does not name a GGUF model on Hugging Face. "
            "Write it as hf:OWNER/REPO:QUANT or hf:OWNER/REPO/FILE.gguf, or download it and give its path."
        )
    quant = match["quant"] if match["quant"] != "latest" else ""
    return HubReference(match["repo"], match["file"] or "", match["revision"] or MAIN, quant or "")


def _match_page(address: str) -> re.Match[str] | None:
    path, _, query = address.partition("#")[0].partition("?")
    path = unquote(path).rstrip("/")
    if shown := parse_qs(query).get("show_file_info"):  # a file picked in the side panel of a model's page
        path = re.sub(r"^([^/]+/[^/]+(/tree/[^/]+)?).*", r"\1", path) + f"/{shown[0]}"
    return _PAGE.fullmatch(path) or _SHORT.fullmatch(path)
