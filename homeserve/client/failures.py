"""What can go wrong between a command and a daemon."""

import httpx

from homeserve.values.errors import HomeserveError
from homeserve.values.text import inert

_LONGEST_MESSAGE_CHARACTERS = 1000


class Unreachable(HomeserveError):
    """Nothing answered, or the connection broke. Trying again may help."""


class Refused(HomeserveError):
    """The server answered with an error, or with something other than what was asked for."""

    def __init__(self, message: str, status: int) -> None:
        super().__init__(message)
        self.status = status


def describe_error(error: object) -> str:
    """The message of an error in OpenAI's or Ollama's shape, made safe to print."""
    while isinstance(error, dict) and (inner := error.get("error") or error.get("message")):
        error = inner
    return inert(str(error)[:_LONGEST_MESSAGE_CHARACTERS]).strip()


def reason_in(response: httpx.Response) -> str | None:
    """The error message in a response's JSON body, or None if it has none."""
    try:
        return describe_error(response.json()["error"])
    except (ValueError, LookupError, TypeError):
        return None
