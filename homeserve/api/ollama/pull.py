"""`/api/pull`. It succeeds at once for a model that is served; an admin can download another."""

import asyncio
import hashlib
from collections.abc import AsyncIterator

from starlette.responses import Response, StreamingResponse

from homeserve.api.dialect import encode
from homeserve.api.manage import read_about_model, refusing
from homeserve.api.routing import Call, Json
from homeserve.config import paths
from homeserve.config.model_names import is_valid
from homeserve.values.errors import HomeserveError, RequestError

_LINES = "application/x-ndjson"
_SUCCESS: Json = {"status": "success"}
_REPORT_S = 0.25


async def pull(call: Call) -> Json | Response:
    asked = await read_about_model(call)
    if not asked.model:
        raise RequestError("`model` is required.", param="model")
    if call.names.find(asked.model):
        return Response(_line(_SUCCESS), media_type=_LINES) if asked.stream else _SUCCESS
    if not call.caller.admin:
        raise RequestError(
            f"No model here is named {asked.model[:100]!r}, and only an admin key may download one. The "
            "server's owner can run `homeserve pull`, or add the name to a model's `aliases`.",
            404,
            "model_not_found",
        )
    if paths.is_model_path(asked.model):
        raise RequestError(
            "A file on the box is added on the box, with `homeserve pull FILE`.", param="model"
        )
    download = _Download(call, asked.model)
    if asked.stream:
        return StreamingResponse(download.lines(), media_type=_LINES)
    with refusing("pull_failed"):
        async for _ in download.reports():
            if await call.http.is_disconnected():
                download.abandoned = True
    return _SUCCESS


class _Download:
    def __init__(self, call: Call, reference: str) -> None:
        self.abandoned = False
        self._configurer = call.backend.configurer
        self._reference = reference
        self._latest: Json = {"status": "pulling manifest"}

    async def lines(self) -> AsyncIterator[str]:
        try:
            async for report in self.reports():
                yield _line(report)
        except HomeserveError as error:
            yield _line({"error": str(error)})
        else:
            yield _line(_SUCCESS)
        finally:
            self.abandoned = True

    async def reports(self) -> AsyncIterator[Json]:
        """Start the download and yield its status. Only progress is repeated: Open WebUI pops up the rest."""
        name = self._reference.removesuffix(":latest") if "://" not in self._reference else ""
        work = self._configurer.pull(self._reference, name if is_valid(name) else None, self._on_progress)
        pulling, reported = asyncio.create_task(work), None
        pulling.add_done_callback(lambda _: pulling.cancelled() or pulling.exception())  # no asyncio warning
        while True:
            if (latest := self._latest) != reported or "digest" in latest:
                yield (reported := latest)
            if pulling.done():
                pulling.result()
                return
            await asyncio.wait([pulling], timeout=_REPORT_S)

    def _on_progress(self, label: str, done_bytes: int, total_bytes: int) -> None:
        """Note the progress, from the download's thread. Cancel it if the client has gone."""
        if self.abandoned:
            raise HomeserveError("The client hung up.")
        digest = hashlib.sha256(label.encode()).hexdigest()
        # Open WebUI shows 0 bytes done as 100%.
        figures = {"digest": f"sha256:{digest}", "total": total_bytes, "completed": max(done_bytes, 1)}
        self._latest = {"status": label, **(figures if total_bytes else {})}


def _line(body: Json) -> str:
    return encode(body) + "\n"
