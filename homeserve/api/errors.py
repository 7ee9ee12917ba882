"""Refusals that every dialect shares."""

from homeserve.values.errors import RequestError

NO_STATE = "It keeps no conversations: send the whole history each time, with `store: false`."


def not_offered(what: str, way_out: str, *, status: int = 400, param: str | None = None) -> RequestError:
    """Make the error for a feature that homeserve lacks. It is never a 501: clients retry every 5xx."""
    return RequestError(f"{what} is not offered by homeserve. {way_out}", status, "not_offered", param=param)
