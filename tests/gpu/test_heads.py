"""On a device each kind of head drafts what it does on the CPU, and takes the memory that was predicted."""

import multiprocessing
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import pytest

from homeserve.config.settings import Settings
from homeserve.config.units import MIB
from homeserve.llama.dry_run import dry_run
from homeserve.models.locate import inspect_model
from homeserve.values.engine import Placement
from tests.support.boxes import estimate
from tests.support.drafting import PAIRS, SPOKEN, Worker, write_pair
from tests.support.engine import job, words
from tests.support.shaped import SHAPES, eagle_for, gemma_head_for, write_shape

pytestmark = pytest.mark.gpu


def drafts_on(placement, pair):
    worker, reply = (
        Worker(pair.model, pair.params(placement=placement)),
        random.Random(0).choices(SPOKEN, k=30),
    )
    worker.dictate(reply)
    worker.run(job(words(100, 1), len(reply)))
    return dict(worker.drafts)


@pytest.mark.parametrize("name", PAIRS)
def test_a_head_drafts_as_on_the_cpu(name, one_device, tmp_path):
    pair = write_pair(name, tmp_path)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:  # a driver starts only once
        there = process.submit(drafts_on, one_device.placement(), pair).result()
    here = drafts_on(Placement(), pair)
    same = sum(there.get(text) == draft for text, draft in here.items())
    assert same > 0.7 * len(here) > 5  # a card rounds otherwise, which settles some ties


@pytest.mark.parametrize(("name", "head_for"), [("gemma-4-12b", gemma_head_for), ("gpt-oss-20b", eagle_for)])
def test_a_separate_head_lies_with_the_last_layers(name, head_for, two_devices, tmp_path):
    shape = SHAPES[name] | {"vocab_size": 16_384} | ({"expert_count": 8} if "oss" in name else {})
    model = inspect_model(str(write_shape(shape, tmp_path / "model.gguf")))
    speculation = {"draft_model": str(write_shape(head_for(shape), tmp_path / "head.gguf"))}
    sized = estimate(Settings(speculation=speculation, **two_devices.settings(split=[1, 1])), model)
    runs = dry_run(model.path, [replace(sized.params, draft_model=None), sized.params]).allocations
    alone, both = ({each.device: each for each in run} for run in runs)
    _, first, last = replace(sized.planner, _calibration=None).predict(sized.params)
    assert both[first.device].weights_bytes == alone[first.device].weights_bytes
    assert both[last.device].weights_bytes > alone[last.device].weights_bytes
    for guess in (first, last):
        assert guess.cache_bytes == both[guess.device].cache_bytes
        assert guess.weights_bytes == pytest.approx(both[guess.device].weights_bytes, abs=MIB)
