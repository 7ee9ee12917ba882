"""Speculation is never slower, and never costs anyone a target. The property tests hold that it is exact."""

import pytest

from homeserve.kinds.text.worker.drafts.lookup import Lookup
from homeserve.scheduler.request import Request
from homeserve.values.jobs import Job, Owner, Prompt
from tests.scheduler.test_costs import bench_on, cpu_s, experts_in_ram_s, gpu_s, rows_of
from tests.support.fake_runner import DENSE, STATEFUL


def recurrent_gpu_s(chunks, pool_cells):
    lengths = {len(chunk.tokens) for chunk in chunks}
    return sum(gpu_s([chunk for chunk in chunks if len(chunk.tokens) == n], pool_cells) for n in lengths)


def speed_up(curve, streams, foresight, grammar=None, **more):
    def writing_s(draft_rows):
        bench = bench_on(curve, slots=8, foresight=foresight, draft_rows=draft_rows, **more)
        for number in range(streams):
            bench.submit(str(number), 20 + number, 200, "document", grammar=grammar)
        bench.run()
        bench.assert_replies_are_solo_replies()
        return bench.now_s

    return writing_s(0) / writing_s(24)


@pytest.mark.parametrize(
    ("curve", "streams", "foresight", "more", "least"),
    [
        (gpu_s, 1, 0.9, {}, 4),
        (gpu_s, 4, 0.9, {}, 2),
        (gpu_s, 1, 0.8, {"draft_s": 0.003}, 1.8),
        (cpu_s, 1, 0.9, {}, 1.5),
        (recurrent_gpu_s, 1, 0.9, {"traits": STATEFUL}, 2.5),
        (recurrent_gpu_s, 4, 0.9, {"traits": STATEFUL}, 2),
        (gpu_s, 1, None, {"grammar": "any"}, 1.3),
        # Where it cannot pay.
        (cpu_s, 1, 0.3, {}, 0.95),
        (cpu_s, 8, 0.5, {}, 0.95),
        (cpu_s, 1, 0.7, {"draft_s": 0.012}, 0.95),
        (experts_in_ram_s, 4, 0.5, {}, 0.95),
        (recurrent_gpu_s, 4, None, {"traits": STATEFUL, "grammar": "any"}, 0.95),
    ],
)
def test_drafts_are_taken_where_they_pay_and_only_there(curve, streams, foresight, more, least):
    assert speed_up(curve, streams, foresight, **more) > least


def test_another_requests_drafts_never_slow_a_voice_reply_below_its_pace():
    def slow_s(chunks, pool_cells):
        return 0.15 + 0.01 * rows_of(chunks)

    bench = bench_on(slow_s, foresight=0.95, draft_rows=24, traits=DENSE)
    bench.submit("summary", 20, 900, "background")
    bench.run(until=lambda: len(bench.replies["summary"]) > 200)
    alone_rows = max(plan.shape.rows for plan in bench.plans[-5:])
    first = len(bench.plans)
    bench.ask("voice", 20, 40, "voice", drafts=False)
    beside = [
        slow_s(plan.chunks, 0) + 0.01 * sum(d.most_tokens for d in plan.drafts.values())
        for plan in bench.plans[first + 3 :]
    ]
    assert alone_rows > 10 and sum(beside) / len(beside) < 1.1 / 5


def request_of(name, owner, tokens):
    return Request(Job(name, Prompt(tuple(tokens[:2])), Owner(owner)), list(tokens), 99, 0, 0)


def guess_for(lookup, request):
    lookup.offer(request)
    return lookup.draft({request.job.id: 3})[request.job.id]


def test_lookup_follows_the_longest_match_and_its_commonest_sequel():
    assert guess_for(Lookup(), request_of("", "", [7, 1, 2, 3, 4, 5, 9, 2, 8, 1, 2])) == [3, 4, 5]
    assert guess_for(Lookup(), request_of("", "", [1, 5, 6, 1, 5, 7, 1, 9, 1])) == [5, 7, 1]
    assert guess_for(Lookup(), request_of("", "", [1, 2, 3])) == []


def test_lookup_remembers_an_owners_replies_for_that_owner_alone():
    lookup = Lookup()
    lookup.offer(request_of("first", "ana", [90, 91, 1, 2, 3, 4]))
    lookup.forget("first")
    assert guess_for(lookup, request_of("again", "ana", [80, 1, 2])) == [3, 4]
    assert guess_for(lookup, request_of("prompt", "ana", [80, 90])) == []
    assert guess_for(lookup, request_of("other", "ben", [80, 1, 2])) == []


def test_a_reply_that_does_not_copy_soon_loses_the_odds_that_its_owners_edits_earned():
    lookup = Lookup()

    def odds_after(name, prompt, reply):
        request = request_of(name, "ana", prompt)
        for token in reply:
            lookup.offer(request)
            request.tokens.append(token)
        return lookup.offer(request).odds[0]

    for edit in range(100, 2100, 100):
        odds_after(str(edit), [*range(edit, edit + 20)], range(edit, edit + 10))
        lookup.forget(str(edit))
    letter = [*range(3000, 3040)]
    assert odds_after("letter", letter, letter[:20:2]) < 0.4
    assert odds_after("edit", [4000, 4001, 4002], [4000]) > 0.6
