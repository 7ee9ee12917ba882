"""Turns the end of a request into an error for its client, a record for the history and a line of the log."""

import logging
import traceback

from homeserve.kinds.request import OpenRequest
from homeserve.values.errors import RequestError
from homeserve.values.records import Outcome, Record

log = logging.getLogger(__name__)

_HUNG_UP = "client_disconnected"
_NEVER_BEGUN = ("queue_timeout", "engine_unavailable")


def hung_up() -> RequestError:
    return RequestError("The client hung up.", 499, _HUNG_UP)


def as_request_error(error: Exception, request_id: str) -> RequestError:
    if isinstance(error, RequestError):
        return error
    if isinstance(error, MemoryError):
        return RequestError("The server is out of memory. Try again shortly.", 503, "out_of_memory")
    # The exception's message is left out, since it may quote the request.
    frames = "".join(traceback.format_tb(error.__traceback__))
    log.error("%s met a bug in homeserve:\n%s%s", request_id, frames, type(error).__name__)
    message = f"homeserve has a bug. Please report it with the log's lines for request {request_id}."
    return RequestError(message, 500, "internal_error")


def record_of(request: OpenRequest, error: RequestError | None) -> Record:
    return Record(
        arrived_at=request.arrived_at,
        owner=request.owner.id,
        owner_label=request.owner.label,
        request_class=request.request_class,
        outcome=_outcome(request, error) if error else "completed",
        reason=error.code if error else request.answered,
        prompt_tokens=request.prompt_tokens,
        output_tokens=request.output_tokens,
        total_s=request.age_s,
        timings=request.timings,
        dropped_messages=request.dropped_messages,
        model=request.model,
        kind=request.kind,
        route=request.route,
    )


def log_record(request_id: str, record: Record, *, name_model: bool) -> None:
    """Log how a request ended. An error's message is left out, since it may quote the request."""
    who = "".join(filter(str.isprintable, (record.owner_label or record.owner)[:64]))
    line = f"{record.request_class} from {who}: {record.outcome} ({record.reason})"
    if record.dropped_messages:
        line += f", with its {record.dropped_messages:,} oldest messages dropped to fit"
    if record.output_tokens:
        timings = record.timings
        line += (
            f", {record.prompt_tokens:,} tokens in ({timings.cached_tokens:,} cached), "
            f"{record.output_tokens:,} out; queue {timings.queue_s:.2f} s, "
            f"prefill {timings.prefill_s:.2f} s, decode {timings.decode_s:.2f} s"
        )
    else:
        line += f" after {record.total_s:.2f} s"
    # Indexing one file sends thousands of embedding requests.
    usual = logging.INFO if record.kind == "chat" else logging.DEBUG
    level = usual if record.outcome in ("completed", "cancelled") else logging.WARNING
    log.log(level, "%s%s %s", request_id, f" for {record.model}:" if name_model else "", line)


def _outcome(request: OpenRequest, error: RequestError) -> Outcome:
    if error.code in ("cancelled", _HUNG_UP):
        return "cancelled"
    begun = request.stage in ("engine", "sending") and error.code not in _NEVER_BEGUN
    return "failed" if begun or error.status == 500 else "rejected"
