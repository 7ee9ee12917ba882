"""Errors meant for people. Each message names the cause, the numbers and the way out."""


class HomeserveError(Exception):
    """A failure that a command prints as one message, with no traceback."""

    exit_code = 1


class UsageError(HomeserveError):
    """The command was called wrongly."""

    exit_code = 2


class ConfigError(HomeserveError):
    """Trying again cannot help until the settings change, so systemd does not restart on it."""

    exit_code = 78


class NoGpuError(HomeserveError):
    """A GPU is expected and cannot be used. It may yet appear, as at boot."""


class EngineError(HomeserveError):
    """llama.cpp refused something. A caller that has a better way out quotes only the cause."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(f"{cause} {way_out}".strip())
        self.cause = cause


class RequestError(Exception):
    """One request is refused or has failed. Each API dialect words this in its own error shape."""

    def __init__(
        self,
        message: str,
        status: int = 400,
        code: str = "invalid_request",
        *,
        param: str | None = None,
        retry_after_s: int | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.code = code
        self.param = param
        self.retry_after_s = retry_after_s
