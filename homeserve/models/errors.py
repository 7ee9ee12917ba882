"""What can be wrong with a model."""

from homeserve.values.errors import HomeserveError


class ModelError(HomeserveError):
    """The model cannot be found, fetched or used. Not a ConfigError: a mount or a network may yet come up."""


class MissingFileError(ModelError):
    """No such file, on the disk or on the hub."""


class OllamaOnlyError(ModelError):
    """The file is in a layout that only Ollama reads."""

    def __init__(self, message: str, name: str) -> None:
        super().__init__(message)
        self.name = name


class ChecksumError(ModelError):
    """A download was not the file that was expected."""


class UnreachableError(ModelError):
    """A host did not answer, or is out of order."""

    retry_after_s: float | None = None
    """Set if the host limits its rate, and said for how long."""


class HubUnreachableError(UnreachableError):
    """That host is the hub."""
