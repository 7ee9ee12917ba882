"""The models under `models`: whether they can be served, and what apps have asked of them."""

from collections import Counter
from collections.abc import Iterator, Sequence

from homeserve.config.settings import Settings
from homeserve.doctor.findings import Finding, failure, note, warning
from homeserve.doctor.symptoms import sent_by
from homeserve.history.summary import senders_by_error
from homeserve.status import DaemonStatus
from homeserve.values.records import Record
from homeserve.values.text import counted

RELOAD = "Run `homeserve reload`, unless you started it with flags that say so."
_MOST_NAMES_SHOWN = 6
_CURES = {
    "model_not_found": "Give the app a name from `homeserve models`, or add one with `homeserve pull`.",
    "not_offered": "Have the app send text, not token ids. In LangChain: `check_embedding_ctx_length=False`.",
    "queue_full": "Have the app send fewer at once. In Open WebUI: RAG_EMBEDDING_CONCURRENT_REQUESTS.",
    "context_length_exceeded": "Have the app cut smaller chunks, or raise that model's `limits.context`.",
}


def check_served(status: DaemonStatus) -> Iterator[Finding]:
    for model in status.models[1:]:
        if model.failed or model.state == "restarting":
            yield failure("model", f"{model.name} is down. {model.detail}")
    if asked := list(status.unknown_names.items())[:_MOST_NAMES_SHOWN]:
        names = ", ".join(f"{name} ({counted(requests, 'request')})" for name, requests in asked)
        yield note(
            "model",
            f"Apps asked for names that no model has, and {status.model} answered: {names}.",
            "To serve the model that an app means, run `homeserve pull NAME`.",
            f"If {status.model} will do, add the name to `aliases`.",
        )


def check_all_are_served(status: DaemonStatus, settings: Settings) -> Iterator[Finding]:
    served = {model.name for model in status.models[1:]}
    if different := sorted(served ^ set(settings.models)):
        yield warning("model", f"The daemon and the config differ over {', '.join(different)}.", RELOAD)


def explain_embeddings(records: Sequence[Record]) -> Iterator[Finding]:
    """Warn of each failed embedding or reranking request, since one can drop a file from an index."""
    lost = Counter((r.kind, r.reason) for r in records if r.outcome in ("rejected", "failed"))
    senders = senders_by_error(records)
    for (kind, reason), requests in lost.most_common():
        message = (
            f"{counted(requests, f'{kind} request')} got no answer ({reason}).{sent_by(senders, reason)}"
        )
        yield warning("rejections", message, _CURES.get(reason, "The app was told why: see its log."))
