"""Errors meant for people. Each message names the cause, the numbers and the way out."""

RETRY_AFTER_S = 5


class HomeserveError(Exception):
    """A failure that a command prints as one message, with no traceback."""

    exit_code = 1


class UsageError(HomeserveError):
    """The command was called wrongly."""

    exit_code = 2


class ConfigError(HomeserveError):
    """The settings are at fault. Trying again cannot help, so systemd does not restart after it."""

    exit_code = 78


class NoGpuError(HomeserveError):
    """A GPU is expected and cannot be used. It may yet appear, as at boot."""


class EngineError(HomeserveError):
    """llama.cpp refused something. `cause` is the message without its advice, for callers with their own."""

    def __init__(self, cause: str, way_out: str = "") -> None:
        super().__init__(f"{cause} {way_out}".strip())
        self.cause = cause


class RequestError(Exception):
    """One request is refused or has failed. Each API dialect turns this into its own form of error."""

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


def unavailable(message: str, code: str) -> RequestError:
    """A 503 error that tells the client to try again shortly."""
    return RequestError(message, 503, code, retry_after_s=RETRY_AFTER_S)


class ContextExceededError(RequestError):
    """A conversation is too long. It carries the counts, so each dialect can word it as clients expect."""

    WAY_OUT = "Start a new chat or raise `limits.context`."
    prompt_tokens: int
    context_tokens: int


def context_exceeded(prompt_tokens: int, context_tokens: int, qualifier: str = "") -> RequestError:
    error = ContextExceededError(
        f"This conversation is {qualifier}{prompt_tokens:,} tokens; the limit is {context_tokens:,}, reply "
        f"included. {ContextExceededError.WAY_OUT}",
        code="context_length_exceeded",
    )
    error.prompt_tokens, error.context_tokens = prompt_tokens, context_tokens
    return error
