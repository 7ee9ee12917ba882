import pytest
from hypothesis import given
from hypothesis import strategies as st

from homeserve.config.settings import DEFAULT_CLASSES
from homeserve.history.summary import Spread, is_on_target, measure_overlap, spread, summarize
from homeserve.loadgen.metrics import measure
from homeserve.loadgen.sample import Sample
from tests.support.records import make_record, make_rejection


@given(st.lists(st.floats(0, 60), min_size=1, max_size=40))
def test_the_dashboard_and_a_replay_agree_on_the_same_requests(waits_s):
    records = [make_record(prefill_s=wait_s, output_tokens=1) for wait_s in waits_s]
    samples = [Sample(outcome="completed", sent_s=0, ttft_s=wait_s, completion_s=61) for wait_s in waits_s]
    top = summarize(records, DEFAULT_CLASSES).classes["chat"]
    replay = measure(samples, 1, DEFAULT_CLASSES)
    assert top.first_token_s == Spread(p50=replay.ttft_s.p50, p95=replay.ttft_s.p95)
    assert top.on_target / top.completed == replay.goodput


def test_percentiles_are_interpolated():
    assert spread([20.0, 0.0]) == Spread(p50=10, p95=19)
    assert spread([None, 3.0]) == Spread(p50=3, p95=3)
    assert spread([None]) is None


@pytest.mark.parametrize(
    ("changes", "on_target"),
    [
        ({}, True),
        ({"queue_s": 2.9}, False),
        ({"decode_s": 4.1}, False),
        ({"longest_pause_s": 1.1}, False),
        ({"request_class": "background", "queue_s": 20}, True),
        ({"request_class": "background", "queue_s": 40}, False),
    ],
)
def test_each_target_counts(changes, on_target):
    record = make_record(**changes)
    assert is_on_target(record, DEFAULT_CLASSES[record.request_class]) is on_target


def test_refusals_are_counted_but_flatter_no_latency_and_add_no_tokens():
    records = [
        make_record(queue_s=1.0, cached_tokens=40),
        make_record(owner="laptop", owner_label="", prompt_tokens=900),
        make_rejection("context_length_exceeded", prompt_tokens=99_000),
        *[make_rejection("queue_full")] * 2,
        make_record(outcome="failed", reason="engine_crashed", output_tokens=0, prompt_tokens=0),
    ]
    summary = summarize(records, DEFAULT_CLASSES)
    assert list(summary.rejections.items()) == [("queue_full", 2), ("context_length_exceeded", 1)]
    assert summary.failures == {"engine_crashed": 1}
    assert (summary.prompt_tokens, summary.cached_tokens) == (1000, 40)
    assert summary.classes["chat"].first_token_s.model_dump() == pytest.approx({"p50": 0.7, "p95": 1.15})
    assert summary.classes["chat"].per_token_s.p95 == 0.05
    uses = [(use.label, use.requests, use.rejected, use.prompt_tokens) for use in summary.owners]
    assert uses == [("laptop", 1, 0, 900), ("kitchen", 5, 3, 100)]


def test_overlap_counts_who_was_there_at_each_arrival():
    spans = [(0, 10), (1, 2), (2, 1), (3, 1), (10, 1)]
    records = [make_record(arrived_at=at, total_s=length) for at, length in spans]
    overlap = measure_overlap([*records, make_rejection("queue_full", arrived_at=2.5)])
    assert overlap.levels == (1, 2, 3, 2, 1)
    assert (overlap.peak, overlap.share_above(1)) == (3, 0.6)
    assert measure_overlap([]).share_above(1) == 0
