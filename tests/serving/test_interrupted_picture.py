"""A real model and encoder in the test's own event loop, so that an unload can be timed exactly."""

import asyncio

from homeserve.chat.requests import ChatRequest, Message
from homeserve.config.settings import Settings
from homeserve.daemon.preflight import preflight
from homeserve.kinds.request import OpenRequest
from homeserve.kinds.text.model import TextOrder
from homeserve.models.progress import no_progress
from homeserve.serving.registry import Models
from homeserve.values.jobs import Owner
from tests.support.daemon import DEFAULTS
from tests.support.engine import GREEDY, in_event_loop, read_all
from tests.support.projectors import KINDS, TILE_TOKENS, noise, saved, write_random_projector
from tests.support.shaped import Vocabulary, write_shape


@in_event_loop
async def test_a_picture_that_an_unload_interrupted_is_protected_while_it_is_redone(tmp_path):
    path = write_shape("tiny-dense", tmp_path / "seer.gguf", Vocabulary(added=TILE_TOKENS))
    write_random_projector(tmp_path / "mmproj-seer.gguf", KINDS["tiny-dense"])
    models = Models(preflight(Settings.model_validate(DEFAULTS | {"model": str(path)}), no_progress))
    model, request, redoing = models.default, OpenRequest(Owner("home")), []
    encoder, on_ready = model.vision.encoder, model.vision.encoder.on_ready

    def unload_the_first_time():
        if model.vision.encoding:
            redoing.append(model.work.redoing)
            if len(redoing) == 1:
                model.sleep()
        on_ready()  # only now, or the child could answer before it is killed

    async def load_only_once_asked():
        while not encoder.awaits_answer():
            await asyncio.sleep(0.01)
        encoder.on_ready, model.vision.wake = unload_the_first_time, wake
        wake()

    wake, model.vision.wake = model.vision.wake, lambda: None
    try:
        await model.open()
        model.attach(request)
        chat = ChatRequest((Message("user", "Look", images=(saved(noise(1)),)),))
        await asyncio.gather(
            model.submit(request, TextOrder(chat, GREEDY, 2, True, 0)), load_only_once_asked()
        )
        assert len(await read_all(request)) == 2
        assert redoing[:2] == [False, True] and not model.work.redoing
    finally:
        await models.close()
