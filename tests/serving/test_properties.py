"""What the real coordinator and the real request limits promise, in seeded households on a virtual clock."""

import asyncio
import itertools
import logging
import random

import pytest

from homeserve.access import Caller
from homeserve.kinds.request import OpenRequest
from homeserve.serving.body_budget import SMALL_BYTES
from homeserve.values.errors import RequestError
from homeserve.values.jobs import Owner
from tests.support.simulated_box import (
    LEAST_STAY_S,
    LOAD_S,
    LONGEST_WAIT_S,
    STEP_S,
    UNLOAD_S,
    SimulatedBox,
    in_virtual_time,
    now_s,
)

SWAP_S = UNLOAD_S + LOAD_S + 0.15  # with a few of the coordinator's ticks
OWN_S = SWAP_S + 3 * STEP_S
"""What a request for one token takes if its model must be loaded and nothing is in the way."""
SLOWER = ("chat", "document", "background")


def for_many_seeds(play):
    def test(caplog):
        caplog.set_level(logging.ERROR)
        for seed in range(30):
            print("seed", seed)
            in_virtual_time(asyncio.wait_for(play(random.Random(seed)), 120))

    return test


def box_of_three(rng, **options):
    """The first two models never fit together."""
    return SimulatedBox([rng.randint(6, 10), rng.randint(6, 10), rng.randint(1, 10)], **options)


def household(box, rng, count, within_s, classes=SLOWER):
    def one():
        sizes = rng.randint(1, 15), rng.randint(1, 5)
        return box.ask(rng.randrange(3), rng.choice(classes), *sizes, after_s=rng.uniform(0, within_s))

    return asyncio.gather(*(one() for _ in range(count)))


@for_many_seeds
async def test_a_voice_command_waits_only_for_its_own_model(rng):
    box = box_of_three(rng)
    others = household(box, rng, 8, 3)
    for _ in range(4):
        if rng.random() < 0.3:
            box.reload(rng.randrange(3), new_file=False)
        command = await box.ask(rng.randrange(3), "voice", after_s=rng.random())
        assert command.took_s <= OWN_S + STEP_S
    await others


@for_many_seeds
async def test_a_chat_overtakes_a_backlog_on_another_model_or_on_its_own_before_a_reload(rng):
    box, busy = box_of_three(rng), rng.randrange(2)
    backlog = asyncio.gather(*(box.ask(busy, "background", 5, 5) for _ in range(10)))
    await asyncio.sleep(1)
    if not busy:
        box.reload(0, new_file=False)
    for _ in range(3):
        chat = await box.ask(0, "chat", after_s=rng.random())
        assert chat.took_s <= SWAP_S + LEAST_STAY_S + OWN_S < LONGEST_WAIT_S
    await backlog


@for_many_seeds
async def test_every_request_finishes_however_often_models_swap(rng):
    box = box_of_three(rng, warm=False)
    others, gap_s = household(box, rng, 4, 1), rng.uniform(0.1, 0.5)
    while not others.done():
        await box.ask(rng.randrange(2), rng.choice(("voice", "chat")), after_s=gap_s)
    assert all(len(request.reply) == request.output_tokens for request in await others)


@for_many_seeds
async def test_the_same_work_is_never_thrown_away_twice(rng):
    box = box_of_three(rng, warm=False)
    document = asyncio.ensure_future(box.ask(1, "document", rng.randint(20, 40), 2))
    while not document.done():
        await box.ask(0, "voice", after_s=rng.uniform(0.1, 0.8))
    losses = document.result().losses
    assert losses and len(set(losses)) == len(losses), "each is how long its reply was at the time"


@for_many_seeds
async def test_a_reload_or_a_sleep_fails_nothing(rng):
    box = box_of_three(rng, warm=rng.random() < 0.5, supervision={"idle_sleep_s": 0.1})
    everyone = household(box, rng, 10, 4, ("voice", *SLOWER))
    for _ in range(6):
        await asyncio.sleep(rng.random())
        model = box.served[index := rng.randrange(3)]
        if rng.random() < 0.3:
            await box.coordinator.unload(model)
        else:  # weights that are not in memory when their file is replaced are gone for good
            box.reload(index, new_file=model.presence == "loaded" and rng.random() < 0.5)
    assert all(len(request.reply) == request.output_tokens for request in await everyone)
    await asyncio.sleep(3)
    assert all(model.presence == "unloaded" for model in box.created)
    assert all(model.closed == (model not in box.served) for model in box.created)


@for_many_seeds
async def test_one_sender_never_locks_another_out(rng):
    limit_bytes = rng.choice((2**20, 2**25))
    box = SimulatedBox([10], limits={"body_bytes": limit_bytes, "queue_length": 2})
    requests, names = box.requests, itertools.count()

    async def send(sender, size_bytes, stay_s):
        owner = Owner(sender, str(next(names)))
        request = OpenRequest(owner, rng.choice(("voice", *SLOWER)))
        async with requests.open(request, Caller(owner)):
            with requests.room_for_body(request) as room:
                await room.resize(size_bytes)
                requests.assign(request, box.served[0].preset)
                if not stay_s or rng.random() < 0.5:  # the others are still being uploaded
                    requests.join_queue(request)
                await asyncio.sleep(stay_s)

    sizes = [rng.randint(SMALL_BYTES, limit_bytes) >> rng.choice((0, 0, 1, 3, 8)) for _ in range(80)]
    flood = [
        asyncio.create_task(send("flood", size, 5)) for size in sorted(sizes, reverse=rng.random() < 0.5)
    ]
    await asyncio.sleep(0.1)
    began_s = now_s()
    for size_bytes in (100, rng.randint(1, limit_bytes), limit_bytes):
        await send("person", size_bytes, 0)
    assert now_s() == began_s
    with pytest.raises(RequestError, match=r"Try again|Wait for"):
        await asyncio.gather(*flood)
    for task in flood:
        task.cancel()
    await asyncio.gather(*flood, return_exceptions=True)
