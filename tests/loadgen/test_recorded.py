"""A household's history as a workload, and what it says about overlap."""

from dataclasses import replace

import pytest
from pytest import approx

from homeserve.loadgen.recorded import busiest_stretch, read_overlap_stats, recorded_workload
from homeserve.loadgen.script import draw_shapes, write_script
from homeserve.loadgen.text import TokenEstimator
from homeserve.values.errors import HomeserveError
from homeserve.values.jobs import Timings
from homeserve.values.records import Record


def record(at_s, total_s=5.0, owner="kitchen", cached=0, outcome="completed", output=20):
    timings = Timings(cached_tokens=cached)
    return Record(1e9 + at_s, owner, owner, "voice", outcome, "stop", 500, output, total_s, timings)


EVENING = [record(5000, cached=480), record(5002, cached=450), record(5100, owner="laptop", cached=300)]


def test_the_busiest_stretch_is_the_one_with_the_most_work():
    refused = [record(9000 + n, outcome="rejected", output=0) for n in range(50)]
    assert busiest_stretch([record(0, 9), *EVENING, record(8000), *refused]) == EVENING


def test_lengths_overlaps_and_cache_hits_are_kept_and_idle_time_is_not():
    estimator = TokenEstimator(4, 0)
    script = write_script(draw_shapes(recorded_workload(EVENING), 3, estimator), estimator, "a")
    requests = sorted(script.requests, key=lambda request: request.at_s)
    assert [request.at_s for request in requests] == [0, 2, 8]
    for request in requests:
        assert sum(estimator.tokens(message["content"]) for message in request.messages) == approx(500, abs=5)
        assert (request.max_tokens, request.request_class) == (20, "voice")
    first, second, third = (request.messages[0]["content"] for request in requests)
    assert first.startswith(second)
    assert not first.startswith(third)
    assert {request.messages[0]["content"] for request in script.warm_up} == {first, third}
    assert [request.name for request in requests] == ["person 1", "person 1", "person 2"]


def test_an_empty_history_is_explained():
    assert read_overlap_stats([]) is None
    with pytest.raises(HomeserveError, match="no answered requests"):
        recorded_workload([record(0, outcome="rejected", output=0)])


def test_rare_overlap_advises_fewer_slots_and_a_longer_context():
    overlap = read_overlap_stats([*(record(60 * n) for n in range(99)), record(1)])
    assert (overlap.rarely_overlap, overlap.enough_slots, overlap.peak) == (True, 1, 2)
    assert "1% of this household's last 100 requests" in overlap.sentences()[0]
    assert "fewer slots" in overlap.sentences()[1]


@pytest.mark.parametrize("records", [[record(1.3 * n) for n in range(100)], [record(0), record(60)]])
def test_frequent_overlap_or_a_short_history_advises_no_such_thing(records):
    overlap = read_overlap_stats(records)
    assert not overlap.rarely_overlap
    assert "fewer" not in " ".join(overlap.sentences())


def test_a_request_too_long_for_any_workload_is_left_out():
    vast = replace(EVENING[-1], prompt_tokens=2**21)
    assert recorded_workload([*EVENING, vast]) == recorded_workload(EVENING)
