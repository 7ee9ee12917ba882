from tests.support.engine import in_event_loop, job, running_engine, until, words


@in_event_loop
async def test_streams_in_slots_apart_share_one_step_and_one_pool(tiny_model):
    """A split cache takes a pass for each run of adjacent sequences, and gives each only 256 cells here."""
    sizes = {"slots": 4, "sequences": 4, "context_tokens": 512, "pool_tokens": 1024}
    async with running_engine(tiny_model, **sizes) as engine:
        replies = (300, 20, 20, 300)
        open_requests = [engine.run(job(words(20, seed), reply)) for seed, reply in enumerate(replies)]
        await until(lambda: all(request.finish_reason for request in open_requests))
        status = engine.status()
    late_step = status.steps[-20]
    assert sorted(work.slot for work in late_step.work) == [0, 3]
    assert (status.totals.pauses, status.totals.restarts) == (0, 0)
