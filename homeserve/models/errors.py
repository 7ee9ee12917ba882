"""The errors raised while finding, downloading or reading a model."""

from homeserve.values.errors import HomeserveError


class ModelError(HomeserveError):
    """The model cannot be found, fetched or used. Unlike a ConfigError, it may pass once a mount is up."""


class MissingFileError(ModelError):
    """No such file, on the disk or on the hub."""


class OllamaOnlyError(ModelError):
    """The file is in a layout that only Ollama reads."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name


class ChecksumError(ModelError):
    """A downloaded file does not match its checksum."""


class UnreachableError(ModelError):
    """A host did not answer, or answered with a temporary failure."""

    retry_after_s: float | None = None
    """How long the host asked us to wait, if it is rate limiting."""


class HubUnreachableError(UnreachableError):
    """The Hugging Face hub is unreachable."""
