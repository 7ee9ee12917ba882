import asyncio

from homeserve.config.settings import Settings
from homeserve.loadgen.server import Server
from homeserve.tuning.launcher import private_daemon
from homeserve.tuning.worst_case import fill_other_models
from tests.support.daemon import DEFAULTS, merged
from tests.support.projectors import write_random_projector


def test_the_worst_case_loads_and_fills_every_further_model(tiny_dense, tiny_hybrid, embedder_model):
    models = {
        "coder": {"model": str(tiny_hybrid), "limits": {"slots": 2, "context": 256}},
        "search": {"model": str(embedder_model), "limits": {"context": 32}},
    }
    settings = Settings.model_validate(merged(DEFAULTS, {"model": str(tiny_dense), "models": models}))

    async def filled():
        async with private_daemon(settings) as daemon, Server(daemon.url) as server:
            await fill_other_models(daemon.url)
            return (await server.status()).models

    _, coder, search = asyncio.run(filled())
    assert (coder.state, search.state, search.totals.prompt_tokens) == ("ready", "ready", 4 * 32)
    assert coder.totals.prompt_tokens >= 0.97 * 2 * 256


def test_a_model_that_sees_is_shown_the_largest_picture_that_its_context_holds(tiny_hybrid, tmp_path):
    projector = write_random_projector(tmp_path / "mmproj.gguf", "qwen3vl_merger")
    seeing = {"model": str(tiny_hybrid), "projector": str(projector), "limits": {"context": 512}}

    async def filled():
        settings = Settings.model_validate(merged(DEFAULTS, seeing))
        async with private_daemon(settings) as daemon, Server(daemon.url) as server:
            await fill_other_models(daemon.url)
            return (await server.status()).models

    (seer,) = asyncio.run(filled())
    assert seer.engine.vision.picture_tokens > 512 > seer.totals.prompt_tokens > 512 / 4
