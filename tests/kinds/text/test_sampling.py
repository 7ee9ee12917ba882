from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from homeserve.kinds.text.worker.sampling import Sampler, SamplingError, top_tokens
from homeserve.values.jobs import Job, Owner, Prompt, Sampling

END = 3
ODDS = [0.5, 0.3, 0.15, 0.05]
UNFILTERED = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 1}


def draw(count, odds=ODDS, prompt=(), reply=(), **settings):
    sampler = Sampler(
        Job("", Prompt(prompt), Owner(""), sampling=Sampling(**UNFILTERED | settings), reply=reply), [END]
    )
    return [sampler.sample(np.log(np.array(odds, np.float32))) for _ in range(count)]


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, ODDS),
        ({"temperature": 0}, [1, 0, 0, 0]),
        ({"temperature": 1e-30}, [1, 0, 0, 0]),
        ({"temperature": 0.5}, [odds**2 for odds in ODDS]),
        ({"top_k": 2}, [5, 3, 0, 0]),
        ({"top_k": 1000}, ODDS),
        ({"top_p": 0.9}, [50, 30, 15, 0]),
        ({"top_p": 0}, [1, 0, 0, 0]),
        ({"min_p": 0.5}, [5, 3, 0, 0]),
        ({"typical_p": 0.2}, [0, 1, 0, 0]),
        ({"ignore_eos": True}, [50, 30, 15, 0]),
        ({"logit_bias": ((0, -100), (2, np.log(2)))}, [0, 30, 30, 5]),
    ],
)
@pytest.mark.parametrize("top_k", [0, 4, 300], ids=["all", "few", "many"])
def test_tokens_are_drawn_as_the_settings_say(settings, weights, top_k):
    counts = Counter(draw(1500, ODDS + [1e-12] * 2100, **{"top_k": top_k} | settings))
    assert [counts[token] / 1500 for token in range(4)] == pytest.approx(
        np.divide(weights, sum(weights)), abs=0.04
    )
    assert all(weights[token] for token in counts)


def test_a_seed_repeats_a_reply():
    assert draw(50, seed=7) == draw(50, seed=7) != draw(50, seed=8)


def test_a_sampler_that_is_handed_the_reply_so_far_goes_on_alike():
    settings = {"presence_penalty": 0.3, "frequency_penalty": 0.1, "repeat_penalty": 1.2}
    whole = draw(40, **settings)
    assert whole[15:] == draw(25, reply=tuple(whole[:15]), **settings)


def test_penalties_move_on_from_what_was_said():
    assert draw(5, temperature=0, presence_penalty=2) == [0, 1, 2, 0, 0]
    assert draw(4, temperature=0, frequency_penalty=0.8) == [0, 1, 0, 2]
    assert draw(1, temperature=0, repeat_penalty=2, prompt=(0,)) == [1]
    assert draw(1, temperature=0, repeat_penalty=2, repeat_last_n=1, prompt=(0, 2)) == [0]


@pytest.mark.parametrize("top_k", [0, 1, 40])
@pytest.mark.parametrize("size", [4, 5000])
def test_output_that_is_not_a_number_fails_the_request(top_k, size):
    with pytest.raises(SamplingError):
        draw(1, [np.nan] * size, top_k=top_k)
    with pytest.raises(SamplingError):
        draw(1, [0.5, 0.2, np.nan] + [1e-9] * size, top_k=top_k)


@given(st.integers(256, 150_000), st.integers(1, 256), st.sampled_from([0, 0.5, 0.999]), st.integers(0, 99))
def test_the_groups_find_the_best_tokens(size, count, masked, seed):
    rng = np.random.default_rng(seed)
    logits = rng.standard_normal(size, np.float32)
    logits[rng.random(size) < masked] = -np.inf
    found = top_tokens(logits, count)
    assert len(set(found)) == count and list(logits[found]) == list(np.sort(logits)[::-1][:count])
