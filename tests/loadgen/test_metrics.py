"""Whole plays against the scripted server, reduced to figures that can be worked out by hand."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from homeserve.config.settings import DEFAULT_CLASSES
from homeserve.loadgen.metrics import fairness, measure, spread
from homeserve.loadgen.plan import play_closed, play_timed, play_waves
from homeserve.loadgen.sample import PlannedRequest, Sample
from homeserve.loadgen.server import Server
from tests.support.scripted_server import CUT, URL, Reply, ScriptedServer, chunk, simulate, usage


def request(request_class="chat", tokens=10, at_s=0.0):
    return PlannedRequest(({"role": "user", "content": "word" * 10},), tokens, request_class, at_s=at_s)


def play(scripted, how, requests, *arguments):
    async def run():
        async with Server(URL) as server:
            return await how(server, requests, *arguments)

    return simulate(scripted, run())


def engine(**settings):
    return ScriptedServer(prompt_token_s=0, reply_token_s=lambda _: 0.1, **settings)


def test_a_closed_loop_keeps_its_clients_busy():
    figures = measure(play(engine(), play_closed, [request()] * 8, 4), 4, DEFAULT_CLASSES)
    assert (figures.completed, figures.peak_streams, figures.goodput) == (8, 4, 1)
    assert (figures.window_s, figures.output_tokens_per_s, figures.prompt_tokens_per_s) == approx((2, 40, 80))
    assert figures.itl_s.samples == 8 * 9
    assert figures.reply_tokens_per_s == approx(10)


def test_a_server_with_one_slot_shows_no_overlap_and_late_first_tokens():
    figures = measure(play(engine(slots=1), play_waves, [request()] * 4, 4), 4, DEFAULT_CLASSES)
    assert figures.peak_streams == 1
    assert sorted(sample.ttft_s for sample in figures.samples) == approx([0.1, 1.1, 2.1, 3.1])
    assert figures.goodput == 0.75


def test_a_wave_waits_for_all_of_the_one_before():
    samples = play(engine(), play_waves, [request(), request(tokens=30), request()], 2)
    assert [sample.sent_s for sample in samples] == approx([0, 0, 3])


def test_timed_arrivals_do_not_wait_for_a_slow_server():
    samples = play(engine(slots=1), play_timed, [request(at_s=at_s) for at_s in (0.4, 0, 0.2)])
    assert [sample.sent_s for sample in samples] == approx([0, 0.2, 0.4])
    assert samples[-1].ttft_s == approx(1.7)


def test_only_completed_requests_give_tokens_and_the_rest_are_misses():
    good = Reply([(0.5, chunk("a")), (0.5, chunk("b", "stop")), (0, usage(30, 10))])
    cut = Reply([(0.5, chunk("a")), (0, usage(30, 500)), (0.5, CUT)])
    scripted = ScriptedServer([good, cut, Reply(status=429, body={}), good])
    requests = [request("voice"), request("voice"), request("voice"), request("chat")]
    figures = measure(play(scripted, play_closed, requests, 1), 1, DEFAULT_CLASSES)
    assert (figures.completed, figures.failed, figures.rejected, figures.stopped_early) == (2, 1, 1, 2)
    assert (figures.output_tokens, figures.output_tokens_per_s) == (20, approx(20 / 3))
    assert (figures.goodput, figures.ttft_s.samples) == (0.5, 2)
    assert {name: each.goodput for name, each in figures.classes.items()} == approx(
        {"voice": 1 / 3, "chat": 1}
    )
    assert figures.fairness == approx(0.8)
    assert (figures.queue_s, figures.pauses, figures.peak_kv_tokens, figures.peak_vram_bytes) == (None,) * 4


def test_each_target_of_a_class_can_be_missed():
    def meets(request_class, **changes):
        times = {"ttft_s": 0.5, "itl_s": [0.5], "completion_s": 1.5, "output_tokens": 11, **changes}
        return Sample(outcome="completed", sent_s=0, **times).meets(DEFAULT_CLASSES[request_class])

    assert meets("voice")
    assert not meets("voice", ttft_s=1.1)
    assert not meets("voice", itl_s=[1.1])
    assert not meets("voice", output_tokens=5)
    assert meets("background", ttft_s=20, completion_s=29)
    assert not meets("background", completion_s=31)


@given(st.lists(st.floats(0, 1000), min_size=1, max_size=120))
def test_percentiles_are_numpys_and_are_marked_when_samples_are_few(values):
    figures = spread(values)
    assert [figures.p50, figures.p95, figures.p99] == approx(list(np.percentile(values, [50, 95, 99])))
    assert ("p95" in figures.too_few, "p99" in figures.too_few) == (len(values) < 20, len(values) < 100)


def test_fairness_needs_two_classes_and_some_service():
    assert [fairness(shares) for shares in ([1], [0, 0], [1, 0], [0.5, 0.5])] == [None, None, 0.5, 1]
