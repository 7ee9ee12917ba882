"""What an app is told about the daemon, and the steps that tell it."""

from dataclasses import dataclass, field

import yaml

PLACEHOLDER_KEY = "none"
"""A dummy key, for apps that insist on one when the daemon needs none."""


@dataclass(frozen=True, slots=True)
class Connection:
    url: str
    key: str | None
    model: str
    context_tokens: int
    embedder: str | None = None
    """The running daemon's first embedding model."""
    reranker: str | None = None

    @property
    def openai_url(self) -> str:
        return f"{self.url}/v1"

    @property
    def keyed_url(self) -> str:
        """The URL with the key in its path, for an app that cannot send one in a header."""
        return f"{self.url}/k/{self.key}" if self.key else self.url

    @property
    def some_key(self) -> str:
        return self.key or PLACEHOLDER_KEY


@dataclass(frozen=True, slots=True)
class Instruction:
    where: str
    settings: dict[str, str] = field(default_factory=dict)
    is_environment: bool = False
    file_text: str = ""
    """Text to paste into a file as it is."""

    def lines_to_type(self) -> list[str]:
        width = max(map(len, self.settings), default=0)
        settings = [
            f"  {name}={value}" if self.is_environment else f"  {name:<{width}}  {value}"
            for name, value in self.settings.items()
        ]
        # A file's lines are not indented, since that would change what YAML means.
        return [*settings, *(["", *self.file_text.splitlines()] if self.file_text else [])]


def as_yaml(settings: object) -> str:
    return yaml.safe_dump(settings, sort_keys=False, allow_unicode=True).strip()
