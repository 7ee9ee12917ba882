"""Workload files, the requests made from them, and how they are sized to a box."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from homeserve.loadgen.plan import make_plan
from homeserve.loadgen.script import draw_shapes, with_poisson_arrivals, write_script
from homeserve.loadgen.speed import ServerSpeed
from homeserve.loadgen.text import TokenEstimator, prose
from homeserve.loadgen.workload import load_workload, shipped_workloads
from homeserve.values.errors import UsageError
from homeserve.values.jobs import REQUEST_CLASSES

ESTIMATOR = TokenEstimator(4, 10)
PLAYS = [1, 2, 4, 8] * 2


def text_of(request):
    return "".join(message["content"] for message in request.messages)


def household(salt="a", **options):
    return write_script(
        draw_shapes(load_workload("household"), 16, ESTIMATOR, **options), ESTIMATOR, salt
    ).requests


@given(st.text(max_size=5), st.integers(-50, 3000))
def test_prose_has_its_length_and_grows_at_the_end(seed, characters):
    text = prose(seed, characters)
    assert text
    assert abs(len(text) - max(0, characters)) <= 15
    assert prose(seed, characters + 500).startswith(text)


def test_the_household_has_every_class_and_both_endings():
    requests = household()
    assert {request.request_class for request in requests} == set(REQUEST_CLASSES)
    assert {request.ignore_eos for request in requests} == {True, False}
    assert requests == household()


def test_prompts_share_a_prefix_only_where_the_workload_says():
    for first, second in itertools.combinations(household(), 2):
        pairs = zip(text_of(first), text_of(second), strict=False)
        shared = len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))
        if first.name == second.name and first.name in ("speaker", "tagging", "conversation"):
            assert shared >= len(first.messages[0]["content"])
        else:
            assert shared < 40


def test_a_later_turn_carries_the_earlier_ones():
    first, second, third = (request.messages for request in household() if request.name == "conversation")
    assert (third[:3], second[:1]) == (second, first)
    assert [message["role"] for message in second] == ["user", "assistant", "user"]


def test_another_salt_changes_the_text_and_keeps_the_lengths():
    for one, other in zip(household("a"), household("b"), strict=True):
        assert text_of(one) != text_of(other)
        assert (one.max_tokens, len(text_of(one))) == (other.max_tokens, approx(len(text_of(other)), abs=40))


@pytest.mark.parametrize("name", shipped_workloads())
@pytest.mark.parametrize("context", [256, 4096])
def test_every_shipped_workload_stays_within_the_context(name, context):
    for request in write_script(
        draw_shapes(load_workload(name), 32, ESTIMATOR, context_tokens=context), ESTIMATOR, "a"
    ).requests:
        assert (
            ESTIMATOR.template_tokens + ESTIMATOR.tokens(text_of(request)) + request.max_tokens <= context + 2
        )


def test_arrivals_keep_their_rate_and_their_pattern():
    slow, fast = (
        [request.at_s for request in with_poisson_arrivals(household() * 20, rate)] for rate in (0.5, 2)
    )
    assert slow[-1] == approx(640, rel=0.03)
    assert slow == approx([4 * at_s for at_s in fast])


@pytest.mark.parametrize(
    ("prefill", "decode", "count", "shortened"),
    [(250, 65, 16, False), (4000, 400, 160, False), (40, 8, 16, True)],
)
def test_a_replay_sizes_itself_to_the_box(prefill, decode, count, shortened):
    plan = make_plan(load_workload("household"), ServerSpeed(ESTIMATOR, prefill, decode), PLAYS, 250)
    assert (plan.count, plan.scale < 1) == (approx(count, rel=0.25), shortened)
    assert 180 < sum(map(plan.expected_s, PLAYS)) <= 250 * 1.3
    assert plan.shapes(1) == plan.shapes(8)


def test_a_workload_may_be_typed_loosely(tmp_path):
    path = tmp_path / "mine.yaml"
    request = '{name: , class: Voice, prompt_tokens: ["20", 1k], reply_tokens: 8}'
    path.write_bytes(f"description:\r\nrequests:\r\n- {request}\r\n".encode("utf-16"))
    workload = load_workload(str(path))
    assert (workload.name, workload.requests[0].prompt_tokens) == ("mine", (20, 1024))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("requests:\n- prompt_token: 5\n  reply_tokens: 5", r"line 2.*prompt_tokens"),
        ("requests:\n- prompt_tokens: 5\n  reply_tokens: [9, 3]", r"line 3.*shortest first"),
        ("requests:\n- {prompt_tokens: [1, 2, 3], reply_tokens: 5}", r"like \[20, 60\]"),
        ("requests:\n- {prompt_tokens: 5, reply_tokens: 5, class: voise}", "voice"),
        ("requests:\n- {prompt_tokens: 5, reply_tokens: 5, clas: voice}", "Did you mean .*class`"),
        ("requests:\n- {prompt_tokens: 5, reply_tokens: 5, at_s: 3}", "arrivals: scripted"),
        ("requests:\n- {prompt_tokens: 5, reply_tokens: 5, count: 900, turns: 9}", "at most 2,000"),
        ("requests:\n- {prompt_tokens: [1.000, 2.000], reply_tokens: 5}", "expected 1000 or 1,"),
        ("requests: []", "`requests`: expected at least 1 item"),
        ("", "requests"),
        ("requests: [", "line"),
        ("version: 2\nrequests:\n- {prompt_tokens: 5, reply_tokens: 5}", "upgrade"),
    ],
)
def test_a_bad_workload_is_explained(tmp_path, text, words):
    path = tmp_path / "bad.yaml"
    path.write_text(text)
    with pytest.raises(UsageError, match=words) as raised:
        load_workload(str(path))
    assert "bad.yaml" in str(raised.value)


def test_a_slip_in_the_only_request_is_one_problem(tmp_path):
    (path := tmp_path / "bad.yaml").write_text(
        "requests:\n- {prompt_tokens: 5, reply_tokens: 5, clas: voice}"
    )
    with pytest.raises(UsageError) as raised:
        load_workload(str(path))
    assert len(str(raised.value).splitlines()) == 1


def test_an_unknown_workload_lists_the_shipped_ones():
    with pytest.raises(UsageError, match=r"household.*recorded"):
        load_workload("houshold")
