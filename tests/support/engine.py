"""A real engine in the test's own event loop."""

import asyncio
import contextlib
import functools
import itertools
import random
from dataclasses import replace

from homeserve.config.settings import Settings
from homeserve.hardware.build import installed_backends
from homeserve.kinds.request import OpenRequest
from homeserve.kinds.text.engine import Engine
from homeserve.models.model_file import ModelFile
from homeserve.values.engine import EngineParams
from homeserve.values.jobs import Job, Owner, Prompt, Sampling, Token
from tests.support.shaped import FIRST_BYTE_TOKEN

GREEDY = Sampling(temperature=0, ignore_eos=True)
LIMIT_S = 1200 if installed_backends() else 120  # a driver may have to compile its kernels first
_ids = itertools.count()


class DirectEngine(Engine):
    """Takes jobs that no HTTP request stands behind."""

    def run(self, job):
        request = OpenRequest(job.owner, job.request_class)
        request.id, request.reply = job.id, [Token(token, b"") for token in job.reply]
        self.submit(request, job)
        self.worker.wake()
        return request


def in_event_loop(test):
    @functools.wraps(test)
    def run(*arguments, **fixtures):
        asyncio.run(asyncio.wait_for(test(*arguments, **fixtures), LIMIT_S))

    return run


@contextlib.asynccontextmanager
async def running_engine(
    model, *, worker="homeserve.kinds.text.worker", wait=True, settings=None, params=None, **changes
):
    sizes = {
        "slots": 2,
        "context_tokens": 1024,
        "pool_tokens": 2048,
        "sequences": 4,
        "host_cache_bytes": 2**26,
    }
    engine = DirectEngine(
        ModelFile.read(model), params or EngineParams(**sizes | changes), Settings(**settings or {}), worker
    )
    engine.worker.wake()
    try:
        if wait:
            await engine.worker.wait_ready()
        yield engine
    finally:
        await engine.close()


def words(count, seed):
    return tuple(random.Random(seed).choices(range(FIRST_BYTE_TOKEN, FIRST_BYTE_TOKEN + 256), k=count))


def job(tokens, reply=24, request_class="chat", owner="home", sampling=GREEDY, branches=(), **more):
    prompt = Prompt(tuple(tokens), branch_points=branches)
    return Job(str(next(_ids)), prompt, Owner(owner), request_class, reply, sampling, **more)


async def read_all(request):
    reply = []
    while tokens := await request.read():
        reply += (token.id for token in tokens)
    return reply


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def solo(engine, wanted, **changes):
    name = f"stranger {next(_ids)}"
    request = engine.run(replace(wanted, id=name, owner=Owner(name), **changes))
    reply = await read_all(request)
    assert (request.timings.cached_tokens, request.timings.pauses) == (0, 0)
    return reply


async def assert_same_reply(engine, wanted, reply, tie_logits=0.06):
    """Token for token. Where the two part, the tokens must be tied, and the comparison goes on from there."""
    done, bias = 0, dict(wanted.sampling.logit_bias)
    while done < len(reply):
        rest = await carry_on(engine, wanted, reply[:done], len(reply) - done)
        done += next((at for at, token in enumerate(rest) if token != reply[done + at]), len(rest))
        if done < len(reply):
            nudged = replace(
                wanted.sampling,
                logit_bias=tuple((bias | {reply[done]: bias.get(reply[done], 0) + tie_logits}).items()),
            )
            assert await carry_on(engine, replace(wanted, sampling=nudged), reply[:done], 1) == [reply[done]]
            done += 1


async def carry_on(engine, wanted, said, count):
    """The next tokens after `said`, drawn with the seed's noise for their own positions in the reply."""
    return (await solo(engine, wanted, reply=tuple(said), max_tokens=len(said) + count))[len(said) :]
