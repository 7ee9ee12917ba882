from itertools import product

from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from homeserve.values.jobs import REQUEST_CLASSES, Prompt, Sampling
from homeserve.values.pictures import Block
from tests.support.fake_runner import DENSE, GREEDY, STATEFUL, WINDOWED, Bench, cpu_cost_s

OPENING = (90,) * 5
CONTEXT = 200
PICTURES = Block(0, 60, columns=10), Block(100, 8, whole=True), Block(200, 20)
REWRITES = list(product([0, 5, 40], [False, True], [2, 9]))

benches = st.builds(
    Bench,
    slots=st.integers(1, 4),
    context=st.just(CONTEXT),
    pool=st.sampled_from([CONTEXT, 260, 400, 1000]),
    spares=st.integers(0, 5),
    step=st.sampled_from([8, 32, 512]),
    host=st.sampled_from([0, 700, 3000, 10**6]),
    traits=st.sampled_from([DENSE, STATEFUL, WINDOWED]),
    ends=st.booleans(),
    asynchronous=st.booleans(),
    draft_rows=st.sampled_from([0, 24, 24]),
    foresight=st.sampled_from([None, 0.5, 0.9]),
    batching=st.sampled_from(["continuous", "continuous", "continuous", "static"]),
    cost_s=st.sampled_from([cpu_cost_s, lambda chunks: 1.5]),
)
arrivals = st.fixed_dictionaries(
    {
        "system": st.sampled_from([(), (91,) * 40, (92,) * 90]),
        "follows": st.none() | st.integers(0, 30),
        "edit": st.sampled_from([0, 0, 3, 30]),
        "picture": st.sampled_from([None, None, *PICTURES]),
        "words": st.integers(1, 90),
        "reply": st.none() | st.integers(1, 120),
        "request_class": st.sampled_from(REQUEST_CLASSES),
        "owner": st.sampled_from(["kitchen", "kitchen", "laptop"]),
        "one_off": st.booleans(),
        "grammar": st.sampled_from([None, None, "every fifth and sixth"]),
        "then_steps": st.integers(0, 25),
        "then_read_ahead": st.sampled_from([None] * 48 + REWRITES),
        "then_cancel": st.none() | st.none() | st.integers(0, 30),
        "then_fault": st.sampled_from([None] * 20 + ["lose the cache", "crash", "crash"]),
        "sampling": st.sampled_from([GREEDY, Sampling(seed=3), Sampling(seed=4, frequency_penalty=0.7)]),
    }
)


def rows_of(picture):
    return range(~picture.start, ~picture.end, -1)


def with_whole_pictures(tokens):
    """What an edit or the context has left of one becomes text."""
    kept, blocks = list(map(abs, tokens)), []
    for at in range(len(tokens)):
        for picture in PICTURES:
            if tokens[at] == ~picture.start and tokens[:-1][at : at + picture.rows] == (*rows_of(picture),):
                kept[at : at + picture.rows] = rows_of(picture)
                blocks.append(picture._replace(start=at))
    return tuple(kept), tuple(blocks)


def history(bench, name):
    return (*bench.jobs[name].prompt.tokens, *bench.replies[name])


def read_ahead(bench, name, rewritten_tokens, guessed, steps):
    """It may be interrupted by the next arrival, and may come for a request that was cancelled or lost."""
    bench.run()
    kept = history(bench, name)[: max(len(history(bench, name)) - rewritten_tokens, len(OPENING))]
    bench.read_ahead(name, (kept + (80,) * 30)[: CONTEXT - 1], guessed)
    bench.step(steps)


def arrive(
    bench, system, follows, edit, picture, words, then_steps, then_read_ahead, then_cancel, then_fault, **job
):
    names, start = list(bench.jobs), OPENING + system
    if follows is not None and names:
        earlier = names[follows % len(names)]
        start = bench.next_turns.get(earlier) or history(bench, earlier)
        start = start[: max(len(start) - edit, len(OPENING))]
    shown = (*rows_of(picture),) if picture else ()
    tokens, blocks = with_whole_pictures((start + shown + (100 + len(names),) * words)[: CONTEXT - 1])
    branches = tuple(sorted({min(len(OPENING + system), len(tokens) - 1), len(tokens) - 1}))
    bench.submit(str(len(names)), Prompt(tokens, len(OPENING), branches, blocks), **job)
    bench.step(then_steps)
    if then_read_ahead:
        read_ahead(bench, str(len(names)), *then_read_ahead)
    if then_fault == "crash":
        bench.crash(suspects=names[-2:])
    elif then_fault and bench.now_s > getattr(bench.runner, "lost_s", -100) + 100:  # twice running is fatal
        bench.runner.refuses, bench.runner.lost_s = True, bench.now_s
    if then_cancel is not None:
        bench.cancel(str(then_cancel % len(bench.jobs)))


@settings(max_examples=120)
@given(benches, st.lists(arrivals, min_size=4, max_size=14))
def test_everything_ends_with_its_solo_reply_and_the_ledger_balances(bench, script):
    """The bench compares the ledger with the runner's real cells after every step."""
    for arrival in script:
        arrive(bench, **arrival)
    bench.run()
    bench.idle()

    assert bench.finished.keys() >= bench.jobs.keys() - bench.cancelled
    bench.assert_replies_are_solo_replies()
    cache = bench.scheduler.cache
    assert cache.active_cells == 0
    assert cache.store.used_bytes == bench.runner.host_bytes
    assert not any(entry.conversation.paused_request for entry in cache.store.entries)


@settings(max_examples=25, phases=[Phase.generate])
@given(
    flood=st.sampled_from(REQUEST_CLASSES),
    victim=st.sampled_from(REQUEST_CLASSES),
    prompt=st.sampled_from([20, 300, 700]),
    owner=st.sampled_from(["home", "laptop"]),
    slots=st.integers(1, 3),
    spares=st.integers(0, 1),
    host=st.sampled_from([0, 10**6]),
    pool=st.sampled_from([750, 3000]),
)
def test_nobody_starves_under_an_endless_flood(flood, victim, prompt, owner, **limits):
    bench = Bench(context=750, **limits)

    def keep_flooding():
        while len(bench.waiting) < 4:
            bench.submit(f"flood {len(bench.jobs)}", 60, 4, flood)

    keep_flooding()
    bench.step(3)
    bench.submit("victim", prompt, 20, victim, owner)
    bench.run(until=lambda: "victim" in bench.finished, each_step=keep_flooding)
    bench.assert_replies_are_solo_replies()


@settings(max_examples=25, phases=[Phase.generate])
@given(
    shapes=st.lists(st.tuples(st.integers(5, 150), st.integers(2, 40)), min_size=2, max_size=2),
    weight=st.sampled_from([1.0, 1.0, 2.0]),
    slots=st.integers(1, 4),
)
def test_two_busy_owners_are_served_alike_within_a_bound(shapes, weight, slots):
    bench = Bench(slots=slots, context=256)
    owners = {"script": (shapes[0], 1.0, 12), "laptop": (shapes[1], weight, slots + 2)}
    bound = 2 * slots * max(prompt + 2 * reply for prompt, reply in shapes)

    def served(owner):
        names = [name for name in bench.jobs if name.startswith(owner)]
        return sum(bench.computed[name] + len(bench.replies[name][1:]) for name in names) / owners[owner][1]

    for _ in range(8):
        for _ in range(60):
            for owner, ((prompt, reply), weight, backlog) in owners.items():
                if sum(job.owner.id == owner for job in bench.waiting) < backlog:
                    bench.submit(f"{owner} {len(bench.jobs)}", prompt, reply, "chat", owner, weight)
            bench.step()
        assert abs(served("script") - served("laptop")) <= bound
