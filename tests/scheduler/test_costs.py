"""The step's shape is chosen well on four kinds of box.

Each curve is a table of measured steps with the rules of that backend's kernels laid over it. None shares a
constant or a formula with the model that learns it.
"""

import random

import numpy as np
import pytest

from homeserve.scheduler.costs import StepCosts, StepShape
from homeserve.scheduler.plan import Chunk, Restore, Save
from tests.support.fake_runner import DENSE, Bench


def rows_of(chunks):
    return sum(len(chunk.tokens) for chunk in chunks)


def table_s(milliseconds, rows):
    return float(np.interp(rows, list(milliseconds), list(milliseconds.values()))) / 1000


def cpu_s(chunks, pool_cells):
    """SmolLM2-135M on two cores. From 64 rows attention is tiled, and a tile of 1 row costs as 64 do."""
    rows = rows_of(chunks)
    weights = {1: 17, 2: 29, 3: 44, 4: 40, 5: 53, 8: 54, 16: 92, 32: 165, 64: 215, 128: 395, 512: 1500}
    if rows < 64:
        return table_s(weights, rows) + sum((len(c.tokens) + 2) * c.end for c in chunks) * 3.5e-6
    return table_s(weights, rows) + sum((-(-len(c.tokens) // 64) * 64 + 32) * c.end for c in chunks) * 1.4e-6


GPU_MS = {1: 4.6, 8: 4.7, 16: 5.4, 32: 9.5, 64: 12.2, 128: 20, 256: 29.5, 512: 47}


def gpu_s(chunks, pool_cells):
    """An 8B model on an H200, slowed fivefold to a consumer card's speed."""
    cells, mixed = sum(chunk.end for chunk in chunks), len({len(chunk.tokens) for chunk in chunks}) > 1
    attended = cells * (rows_of(chunks) if mixed else len(chunks[0].tokens))
    return 5 * (table_s(GPU_MS, rows_of(chunks)) + cells * 5e-8 + attended * 2.3e-9)


def experts_in_ram_s(chunks, pool_cells):
    """From 32 rows the experts are sent to the card, whatever the step's size."""
    steps = {1: 18, 2: 24, 4: 30, 8: 50, 16: 80, 31: 132, 32: 227, 64: 269, 128: 291, 256: 308, 512: 325}
    return 1.5 * table_s(steps, rows_of(chunks))


def whole_pool_s(chunks, pool_cells):
    return 5 * (table_s(GPU_MS, rows_of(chunks)) + pool_cells * (6e-8 + rows_of(chunks) * 2.4e-9))


def bench_on(curve, **limits):
    """Steps vary by a tenth, and one in fifty stalls."""
    noise = random.Random(0)

    def cost_s(chunks):
        return (
            curve(chunks, bench.runner.used_cells) * noise.gauss(1, 0.1) * (3 if noise.random() < 0.02 else 1)
        )

    def probe_s(rows):
        return curve([Chunk("", 0, 0, [0] * rows, 1)], 0)

    costs = StepCosts(probe_s(1), (probe_s(64) - probe_s(1)) / 64)
    for rows in [] if curve is cpu_s else [1, 2, 4, 8, 16, 32, 64, 128, 256, 512] * 3:  # as a GPU's load does
        costs.observe(DENSE.shape_of([Chunk("", 0, 0, [0] * rows, 1)]), probe_s(rows))
    bench = Bench(**{"slots": 4, "context": 16_384, "cost_s": cost_s, "costs": costs, **limits})
    return bench


def document_beside_chats(curve, chat_tokens, document_tokens):
    """The steps that read the document and those between them, each with what it cost without noise."""
    bench = bench_on(curve)
    for name in ("ana", "ben"):
        bench.submit(name, chat_tokens, 4000, owner=name)
    bench.run(until=lambda: len(bench.replies["ben"]) > 100)
    first = len(bench.plans)
    bench.ask("document", document_tokens, 1, "document")
    return [
        (plan, curve(plan.chunks, plan.shape.cells + plan.shape.idle_cells)) for plan in bench.plans[first:]
    ]


def pauses_s(steps):
    pauses, waited_s = [], 0
    for plan, step_s in steps:
        waited_s += step_s
        if any(chunk.request_id == "ana" for chunk in plan.chunks):
            pauses, waited_s = [*pauses, waited_s], 0
    return pauses


def alone_s(curve, tokens, pool_cells):
    """Read in full steps, with nobody else."""
    chunks = (Chunk("", 0, start, [0] * min(512, tokens - start), 0) for start in range(0, tokens, 512))
    return sum(curve([chunk], pool_cells + chunk.end) for chunk in chunks)


def riding_share(steps):
    reading = [plan for plan, _ in steps if any(chunk.request_id == "document" for chunk in plan.chunks)]
    return sum(len(plan.chunks) > 1 for plan in reading) / len(reading)


@pytest.mark.parametrize(
    ("curve", "chat_tokens", "document_tokens", "longest_pause_s", "slowdown"),
    [
        (cpu_s, 250, 3000, 0.9, 1.5),
        (cpu_s, 2500, 1500, 0.75, 1.9),
        (gpu_s, 250, 8000, 0.36, 1.4),
        (gpu_s, 8000, 8000, 0.4, 1.5),
        (experts_in_ram_s, 2500, 8000, 0.6, 1.2),
        (whole_pool_s, 8000, 8000, 0.6, 1.2),
    ],
)
def test_a_document_is_read_efficiently_and_readers_are_not_kept_waiting(
    curve, chat_tokens, document_tokens, longest_pause_s, slowdown
):
    steps = document_beside_chats(curve, chat_tokens, document_tokens)
    assert max(pauses_s(steps)) < longest_pause_s
    assert sum(step_s for _, step_s in steps) < slowdown * alone_s(curve, document_tokens, 2 * chat_tokens)


@pytest.mark.parametrize(("curve", "rides"), [(cpu_s, False), (experts_in_ram_s, True)])
def test_deep_decodes_ride_only_where_that_is_cheaper(curve, rides):
    assert (riding_share(document_beside_chats(curve, 4000, 6000)) > 0.5) == rides


@pytest.mark.parametrize("curve", [cpu_s, gpu_s, experts_in_ram_s, whole_pool_s])
def test_with_nobody_reading_a_prompt_loses_little_to_full_steps(curve):
    bench = bench_on(curve)
    bench.ask("document", 8000, 1, "document")
    assert sum(curve(p.chunks, p.shape.cells) for p in bench.plans if p.chunks) < 1.3 * alone_s(
        curve, 8000, 0
    )


def test_a_larger_step_is_tried_although_the_first_timings_speak_against_it():
    def cheaper_in_bulk_s(chunks):
        return 0.0075 + 0.00009 * rows_of(chunks)

    bench = Bench(slots=4, context=16_384, cost_s=cheaper_in_bulk_s, costs=StepCosts(0.0075, 0.0005))
    bench.submit("ana", 250, 4000)
    bench.run(until=lambda: len(bench.replies["ana"]) > 20)
    bench.ask("document", 12_000, 1, "document")
    assert {rows_of(plan.chunks) for plan in bench.plans[-12:-2]} == {512}


def test_a_slow_box_holds_the_pause_target_with_small_steps():
    def large_model_s(chunks, pool_cells):
        return 0.1 + 0.03 * rows_of(chunks)

    steps = document_beside_chats(large_model_s, 50, 600)
    assert max(pauses_s(steps)) < 1 and not any(plan.over_target for plan, _ in steps)


@pytest.mark.parametrize(("curve", "emptied"), [(whole_pool_s, True), (gpu_s, False), (cpu_s, False)])
def test_idle_conversations_leave_a_pool_that_every_step_reads(curve, emptied):
    bench = bench_on(curve, spares=4, host=10**7)
    chats = [bench.ask(name, 6000, 30, owner=name) for name in "abcd"]
    bench.step(10)
    assert (bench.scheduler.cache.used_cells < 18_000) == emptied
    bench.ask("follow-up", [*chats[0], 7, 7], owner="a")
    assert bench.cached["follow-up"] == len(chats[0]) - 1


def test_the_next_to_be_evicted_is_saved_while_idle():
    bench = Bench(slots=1, spares=1)
    first = bench.ask("first", 500)
    bench.ask("second", 500)
    bench.step(3)
    idle_steps = len(bench.plans)
    bench.ask("voice", 30, request_class="voice")
    assert not any(
        isinstance(operation, Save) for plan in bench.plans[idle_steps:] for operation in plan.operations
    )
    bench.ask("follow-up", [*first, 7])
    assert any(isinstance(operation, Restore) for plan in bench.plans for operation in plan.operations)
    bench.assert_replies_are_solo_replies()


def test_it_recovers_from_a_first_measurement_taken_cold_and_learns_what_copies_cost():
    costs = StepCosts(0.07, 0.03)
    shapes = [StepShape(1, 1), StepShape(64), StepShape(64, moved_bytes=2**30)]
    true_s = [0.007, 0.026, 0.126]
    for _ in range(60):
        for shape, step_s in zip(shapes, true_s, strict=True):
            costs.observe(shape, step_s)
    assert list(map(costs.predict, shapes)) == pytest.approx(true_s, rel=0.3)
