"""The worst case's part for the models under `models`: load each one, and fill it."""

import asyncio

from homeserve.client import Endpoint
from homeserve.status import ModelStatus, parse_status
from homeserve.tuning.launcher import StartError
from homeserve.values.errors import HomeserveError

_SPARE_TOKENS = 4  # for an opening mark and the reply
_PLAIN_TOKENS = range(32, 232)  # ids that every vocabulary has


async def fill_further_models(url: str) -> None:
    """Those that fit beside the default model stay loaded, at their peak, while it is filled in its turn.

    Raises StartError if one cannot be filled, or only at the cost of its worker.
    """
    endpoint = Endpoint.remote(url)
    async with endpoint.async_client(timeout_s=None) as http:

        async def further() -> list[ModelStatus]:
            return parse_status(endpoint.json_of(await http.get("/status"))).models[1:]

        # The embedders first, so that they are at their peak beside every chat model.
        for model in sorted(await further(), key=lambda model: model.kind == "chat"):
            try:
                with endpoint.explaining():
                    sent = (
                        http.post(route, json={"model": model.name, **body}) for route, body in _full(model)
                    )
                    for response in await asyncio.gather(*sent):
                        endpoint.check(response)
            except HomeserveError as error:
                raise StartError(f"{model.name} could not be filled: {error}") from None
        if crashed := [model.name for model in await further() if model.totals.restarts]:
            raise StartError(
                f"The engine of {crashed[0]} died when it was filled, most likely out of memory."
            )


def _full(model: ModelStatus) -> list[tuple[str, dict[str, object]]]:
    text = "one two " * model.context
    if model.kind == "embedding":
        return [("/v1/embeddings", {"input": [text] * 4})]
    if model.kind == "reranking":
        return [("/v1/rerank", {"query": "one", "documents": [text] * 4})]
    # Each prompt begins differently, so that none shares another's cells.
    length, count = model.context - _SPARE_TOKENS, len(_PLAIN_TOKENS)
    prompts = ([_PLAIN_TOKENS[(slot + n) % count] for n in range(length)] for slot in range(model.slots or 1))
    return [("/v1/completions", {"prompt": prompt, "max_tokens": 1}) for prompt in prompts]
