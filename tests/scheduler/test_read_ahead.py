"""Reading a chat's next turn while idle: what it gains, and that nobody pays for it."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from homeserve.values.jobs import Prompt
from tests.support.fake_runner import DENSE, STATEFUL, WINDOWED, Bench

CUE = (70, 71, 72)  # opens a reply, and is not kept in the history
ANSWER, QUESTION = (80,) * 100, (81,) * 20

every_memory = pytest.mark.parametrize(
    "traits", [DENSE, STATEFUL, WINDOWED], ids=["dense", "stateful", "windowed"]
)


def turn(*tokens):
    return Prompt((*tokens, *CUE), branch_points=(len(tokens),))


def answered(bench, name="first", asked=(5,) * 300, guessed=False, **more):
    """Gives the chat as the model wrote it, and as the template rewrites it."""
    written = bench.ask(name, turn(*asked), 60, **more)
    bench.read_ahead(name, asked + ANSWER, guessed)
    return written, asked + ANSWER


def rows_read_ahead(bench):
    return sum(plan.shape.rows for plan in bench.plans if plan.reads_ahead)


@every_memory
@pytest.mark.parametrize("guessed", [False, True])
def test_the_next_turn_reads_only_its_new_message_and_leaves_one_conversation(traits, guessed):
    bench = Bench(traits=traits)
    _, rewritten = answered(bench, guessed=guessed)
    bench.idle()
    written = bench.ask("next", turn(*rewritten, *QUESTION))
    assert (bench.cached["next"], rows_read_ahead(bench)) == (len(rewritten), len(ANSWER))
    assert [length for length in bench.scheduler.cache.ledger.lengths if length] == [len(written) - 1]
    bench.assert_replies_are_solo_replies()


@every_memory
def test_a_wrong_guess_costs_the_client_nothing(traits):
    bench = Bench(traits=traits)
    written, _ = answered(bench, guessed=True)
    bench.idle()
    whole = bench.ask("next", turn(*written, *QUESTION))
    assert (bench.cached["next"], rows_read_ahead(bench)) == (len(written) - 1, len(ANSWER))
    assert [length for length in bench.scheduler.cache.ledger.lengths if length] == [len(whole) - 1]


@every_memory
def test_another_answer_finds_its_prompt_even_if_earlier_turns_were_rewritten(traits):
    bench = Bench(traits=traits)
    asked = (5,) * 100 + (6,) * 200
    bench.ask("first", turn(*asked))
    bench.read_ahead("first", asked[:100] + ANSWER)
    bench.idle()
    bench.ask("again", turn(*asked))
    assert rows_read_ahead(bench) >= len(ANSWER)
    assert bench.cached["again"] >= len(asked)


@every_memory
def test_a_request_waits_for_one_short_step_and_keeps_what_was_read(traits):
    bench = Bench(slots=1, traits=traits)
    _, rewritten = answered(bench)
    bench.step(3)
    read = rows_read_ahead(bench)
    assert 0 < read < len(ANSWER)
    assert all(bench.cost_s(plan.chunks) < 0.05 for plan in bench.plans[-3:])
    bench.ask("next", turn(*rewritten, *QUESTION))
    assert (rows_read_ahead(bench), bench.cached["next"]) == (read, 300 + read)


@every_memory
def test_it_goes_on_after_a_side_job_and_serves_only_its_owner(traits):
    bench = Bench(traits=traits)
    _, rewritten = answered(bench, owner="laptop")
    bench.step(2)
    bench.ask("title", 50, 5, "background", one_off=True)
    bench.idle()
    for owner in ("stranger", "laptop"):
        bench.ask(owner, turn(*rewritten, *QUESTION), owner=owner)
    assert (bench.cached["stranger"], bench.cached["laptop"]) == (0, len(rewritten))


@every_memory
def test_nothing_is_read_where_the_next_turn_adds_only_its_tags(traits):
    bench = Bench(traits=traits)
    written = bench.ask("first", turn(*(5,) * 300), 60)
    bench.read_ahead("first", [*written, 1, 2, 3])
    bench.idle()
    assert rows_read_ahead(bench) == 0


@settings(max_examples=60)
@given(
    traits=st.sampled_from([DENSE, STATEFUL, WINDOWED]),
    spares=st.integers(0, 3),
    pool=st.sampled_from([500, 700, 3000]),
    host=st.sampled_from([0, 700, 10**6]),
    chats=st.lists(st.tuples(st.integers(20, 300), st.booleans()), min_size=1, max_size=5),
)
def test_no_warm_conversation_is_pushed_out(chats, **limits):
    """Each chat is as warm afterwards as it was before: in the pool, in the host cache, or not at all."""
    bench = Bench(slots=1, context=500, **limits)
    cache = bench.scheduler.cache

    def warm():
        in_pool = {each.ended_request for each in cache._held.values() if not each.guess}
        return in_pool, list(cache.store.entries)

    for number, (tokens, guessed) in enumerate(chats):
        answered(bench, str(number), (10 + number,) * tokens, guessed)
        before = warm()
        bench.idle()
        assert warm() == before
