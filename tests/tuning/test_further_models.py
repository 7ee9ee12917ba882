import asyncio

from homeserve.config.settings import Settings
from homeserve.loadgen.server import Server
from homeserve.tuning.further_models import fill_further_models
from homeserve.tuning.launcher import private_daemon
from tests.support.daemon import DEFAULTS, merged


def test_the_worst_case_loads_and_fills_every_further_model(tiny_dense, tiny_hybrid, embedder_model):
    models = {
        "coder": {"model": str(tiny_hybrid), "limits": {"slots": 2, "context": 256}},
        "search": {"model": str(embedder_model), "limits": {"context": 32}},
    }
    settings = Settings.model_validate(merged(DEFAULTS, {"model": str(tiny_dense), "models": models}))

    async def filled():
        async with private_daemon(settings) as daemon, Server(daemon.url) as server:
            await fill_further_models(daemon.url)
            return (await server.status()).models

    _, coder, search = asyncio.run(filled())
    assert (coder.state, search.state, search.totals.prompt_tokens) == ("ready", "ready", 4 * 32)
    assert coder.totals.prompt_tokens >= 0.97 * 2 * 256
