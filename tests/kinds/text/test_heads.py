"""Each kind of head drafts what a plain computation from the whole text gives, however the worker got there.

`python -m drills.heads` shows that llama-server drafts the same.
"""

import functools
from dataclasses import replace

import numpy as np
import pytest

from homeserve.kinds.text.worker.drafts.drafter import MOST_TOKENS
from homeserve.llama.native.context import Context, open_side_context
from homeserve.llama.native.model import load_model
from homeserve.scheduler.plan import Chunk, Paused, Started
from homeserve.values.engine import OPENING_TOKENS, RECENT_TOKENS, SIDE_TOKENS
from homeserve.values.jobs import Prompt
from homeserve.values.pictures import Block
from tests.support.drafting import DRAFT_TOKENS, PAIRS, SPOKEN_SAMPLING, Worker, write_pair
from tests.support.engine import job, words

TIE_LOGITS = 0.2


class Reference:
    """Computes the whole text afresh for each draft, and shares no code with the sources of drafts."""

    def __init__(self, pair):
        params = pair.params(step_tokens=2048, rollback_tokens=0)
        self.name = pair.name
        self.model = Context(load_model(pair.model, params.placement, mtp_head=params.mtp_head), params)
        self.head = open_side_context(self.model, params)
        self.head.keep_hidden_rows(outputs_only=True)
        self.model.keep_hidden_rows(outputs_only=False)
        for layer in self.head.target_layers():
            self.model.keep_layer_inputs(layer)

    def agrees(self, tokens, draft, seen=None):
        """`seen` are the indexes of the tokens that a head with a cache of its own has read."""
        self.model.trim(0, 0)
        self.head.trim(0, 0)
        count = len(tokens) - 1
        self.model.compute([Chunk("", 0, 0, list(tokens[:-1]), 1)])
        seen = list(seen or range(len(tokens)))
        if self.name == "eagle3":
            tapped = np.hstack([self.model.layer_inputs(layer, count) for layer in self.head.target_layers()])
            rows = np.vstack(
                [self.head.encode(tapped[at : at + 64].copy()).copy() for at in range(0, count, 64)]
            )
            seen = seen[1:]
        else:
            rows = self.model.hidden_rows(count)
        before = np.vstack([np.zeros_like(rows[:1]), rows])
        position, stride = (count, 0) if self.name == "gemma4" else (len(seen) - 1, 1)
        for at in range(0, position * stride, 64):
            part = seen[:-1][at : at + 64]
            self.head.compute([Chunk("", 0, at, [tokens[index] for index in part], 0)], before[part])
        token, row = tokens[-1], before[-1:]
        for depth, guess in enumerate(draft):
            [[logits]] = self.head.compute([Chunk("", 0, position + depth * stride, [token], 1)], row)
            if logits[guess] < logits.max() - TIE_LOGITS:
                return False
            token, row = guess, self.head.hidden_rows(1).copy()
        return True


@pytest.fixture(scope="module", params=PAIRS)
def pair(request, tmp_path_factory):
    return write_pair(request.param, tmp_path_factory.mktemp("models"))


@pytest.fixture(scope="module")
def reference(pair):
    return Reference(pair)


spoken_job = functools.partial(job, sampling=SPOKEN_SAMPLING)


def assert_plain_drafts(worker, reference):
    assert sum(len(draft) == DRAFT_TOKENS for _, draft in worker.drafts) >= 2
    assert [len(text) for text, draft in worker.drafts if not reference.agrees(text, draft)] == []


def changes(worker, kind):
    return [change for change in worker.changes if isinstance(change, kind)]


def test_requests_draft_side_by_side_and_their_replies_are_as_without(pair, reference):
    worker = Worker(pair.model, pair.params())
    jobs = [spoken_job(words(length, length), 24, owner=str(length)) for length in (2, 150)]
    replies = worker.run(*jobs)
    assert_plain_drafts(worker, reference)
    assert 0 < worker.accepted_tokens < sum(len(draft) for _, draft in worker.drafts)
    assert worker.run(*(replace(each, id=f"plain {each.id}", drafts=False) for each in jobs)) == replies
    assert not worker.drafts


def test_the_reference_notices_hidden_rows_that_are_one_token_late(pair, reference):
    worker = Worker(pair.model, pair.params())
    worker.misplace_hidden_rows()
    worker.run(spoken_job(words(20, 1), 40))
    assert sum(not reference.agrees(*each) for each in worker.drafts) > len(worker.drafts) / 4


def test_drafts_are_the_same_after_a_prefix_that_was_cached_shared_or_kept_in_ram(pair, reference):
    worker = Worker(pair.model, pair.params(sequences=2))
    system = words(130, 1)
    [reply] = worker.run(first := spoken_job(system + words(9, 2), 8, branches=(130,)))
    follow_up = (*first.prompt.tokens, *reply, *words(5, 3))
    worker.run(spoken_job(follow_up, 12), spoken_job(system + words(5, 4), 12, branches=(130,)))
    assert all(start.cached_tokens >= 130 for start in changes(worker, Started))
    assert_plain_drafts(worker, reference)

    strangers = [spoken_job(words(200, seed), 1, owner=str(seed)) for seed in (5, 6)]
    worker.run(*strangers)  # they take both sequences
    worker.run(spoken_job(system + words(5, 7), 12, branches=(130,)))
    assert changes(worker, Started)[0].cached_tokens >= 130
    assert_plain_drafts(worker, reference)


@pytest.mark.parametrize("host_cache_bytes", [2**26, 0], ids=["kept in RAM", "computed again"])
def test_drafts_are_the_same_after_a_pause(pair, reference, host_cache_bytes):
    params = pair.params(slots=1, sequences=1, host_cache_bytes=host_cache_bytes)
    worker = Worker(pair.model, params)
    urgent = spoken_job(words(30, 2), 6, "voice", "kitchen")
    worker.run(spoken_job(words(140, 1), 20, "background"), late=urgent)
    assert changes(worker, Paused)
    assert_plain_drafts(worker, reference)


def test_deep_in_a_chat_a_head_reads_the_opening_and_the_latest_tokens(pair, reference):
    worker = Worker(pair.model, pair.params())
    worker.run(spoken_job(words(700, 1), 12))
    start = len(worker.drafts[0][0]) - RECENT_TOKENS
    for text, draft in worker.drafts:
        assert reference.agrees(text, draft, [*range(OPENING_TOKENS), *range(start, len(text))])


def test_a_head_drafts_from_the_text_after_a_picture(pair, tmp_path):
    worker, block = Worker(pair.model, pair.params()), Block(10, 16, columns=4 * ("qwen" in pair.name))
    tokens = (*words(10, 1), *(~row for row in range(block.rows)), *words(5, 2))
    np.random.default_rng(0).standard_normal((block.rows, 128), np.float32).tofile(tmp_path / "rows")
    drafting = replace(spoken_job((), 40), prompt=Prompt(tokens, blocks=(block,)))
    with (tmp_path / "rows").open() as rows:
        worker.runner.rows_file = rows.fileno()
        replies = worker.run(drafting)
        assert worker.accepted_tokens
        assert worker.run(replace(drafting, id="plain", drafts=False)) == replies


@pytest.mark.parametrize("pair", ["qwen"], indirect=True)
def test_a_full_window_begins_afresh(pair, reference):
    worker = Worker(pair.model, pair.params(slots=1))
    worker.run(spoken_job(words(100, 1), SIDE_TOKENS - 90))
    (text, draft), *_ = (each for each in worker.drafts if len(each[0]) + MOST_TOKENS > SIDE_TOKENS)
    window = [*range(OPENING_TOKENS), *range(len(text) - RECENT_TOKENS, len(text))]
    assert len(draft) == DRAFT_TOKENS and reference.agrees(text, draft, window)
