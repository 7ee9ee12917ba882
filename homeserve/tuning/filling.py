"""Before the worst case, bring all that shares memory with the default model's pool to its peak."""

import asyncio
import base64
import io

import httpx
from PIL import Image

from homeserve.client import Endpoint
from homeserve.kinds.table import KINDS
from homeserve.status import ModelStatus, parse_status
from homeserve.tuning.launcher import StartError
from homeserve.values.errors import HomeserveError

_PICTURE_SIZES = [(2048 >> halvings, 1536 >> halvings) for halvings in range(5)]
"""Picture sizes to try, from the largest that an encoder is ever given."""


async def fill_the_rest(url: str) -> None:
    """Bring each further model and each picture encoder to its peak use of memory.

    Those that fit beside the default model stay loaded. Raise StartError if one fails or crashes.
    """
    endpoint = Endpoint.remote(url)
    async with endpoint.async_client(timeout_s=None) as http:

        async def models() -> list[ModelStatus]:
            return parse_status(endpoint.json_of(await http.get("/status"))).models

        # The embedders first, so that they are at their peak beside every chat model.
        for model in sorted(await models(), key=lambda model: (model.default, model.kind == "chat")):
            try:
                with endpoint.explaining():
                    if model.engine and model.engine.vision:
                        await _show_a_picture(endpoint, http, model.name)
                    kind = KINDS[model.kind]
                    bodies = [] if model.default else kind.largest_bodies(model)
                    sent = (http.post(kind.route, json={"model": model.name, **body}) for body in bodies)
                    for response in await asyncio.gather(*sent):
                        endpoint.check(response)
            except HomeserveError as error:
                raise StartError(f"{model.name} could not be filled: {error}") from None
        if crashed := [model.name for model in await models() if model.totals.restarts]:
            raise StartError(
                f"The engine of {crashed[0]} died when it was filled, most likely out of memory."
            )


async def _show_a_picture(endpoint: Endpoint, http: httpx.AsyncClient, model: str) -> None:
    """Send the model the largest picture that fits in its context, if any does."""
    for size in _PICTURE_SIZES:
        Image.new("RGB", size, "teal").save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        parts = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
        body = {"model": model, "messages": [{"role": "user", "content": parts}], "max_tokens": 1}
        response = await http.post("/v1/chat/completions", json=body)
        if response.status_code != 400 or response.json()["error"]["code"] != "context_length_exceeded":
            endpoint.check(response)
            return
