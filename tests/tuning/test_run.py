"""The climb, each stop rule, the recommendation and the worst case, on scripted engines."""

import asyncio
import contextlib
import os

import pytest
from pytest import approx

from homeserve.config.load import load_settings
from homeserve.config.units import GIB, MIB
from homeserve.config.write import draft_config
from homeserve.hardware import Cpu, Machine, Ram
from homeserve.loadgen.workload import Workload
from homeserve.models.locate import inspect_model
from homeserve.sizing.search import plan_for
from homeserve.sizing.survey import survey
from homeserve.tuning.capacity import BoxCapacity
from homeserve.tuning.launcher import PrivateDaemon, StartError
from homeserve.tuning.options import ReplayOptions
from homeserve.tuning.run import Tuning
from homeserve.values.errors import HomeserveError
from tests.support.scripted_server import URL, Reply, ScriptedServer, simulate

CONTEXT = 2048


def workload(request_class="chat", reply_tokens=6):
    kind = {"class": request_class, "prompt_tokens": 40, "reply_tokens": reply_tokens}
    return Workload(name="test", requests=[kind])


class Bench:
    """A Tuning whose daemons are scripted engines. By default they are quick, and batching is free."""

    def __init__(
        self, model, profile="household", free_bytes=16 * GIB, engine=None, loads_up_to=64, **options
    ):
        settings = load_settings(None, {"model": str(model), "profile": profile}).settings
        machine = Machine(cpu=Cpu(cores=2), ram=Ram(total_bytes=32 * GIB, free_bytes=free_bytes))
        info = inspect_model(str(model))
        self.box = BoxCapacity(settings, info, machine, survey(settings, info, machine, quick=True))
        self.launched, self.running, self.progress = [], [], []
        self._engine, self._loads_up_to = engine or {}, loads_up_to
        options = {"workload": workload(), "context_tokens": CONTEXT, "quick": True, **options}
        self.tuning = Tuning(self.box, ReplayOptions(**options), self.progress.append, self._launch)

    @contextlib.asynccontextmanager
    async def _launch(self, settings):
        limits = settings.limits
        if limits.slots > self._loads_up_to:
            raise StartError("llama.cpp could not allocate the cache.")
        engine = self._engine(settings) if callable(self._engine) else self._engine
        sized = {"slots": limits.slots, "context": limits.context, "is_homeserve": True}
        self.launched.append(settings)
        self.running.append(ScriptedServer(**{"reply_token_s": lambda _: 0.05, **sized, **engine}))
        try:
            yield PrivateDaemon(URL, os.getpid())
        finally:
            self.running.pop()

    def do(self, coroutine):
        return simulate(lambda: self.running[-1], coroutine)

    def run(self):
        return self.do(self.tuning.run())


@pytest.fixture
def bench(tiny_dense):
    return lambda **arguments: Bench(tiny_dense, **arguments)


def levels(result):
    return [level.concurrency for level in result.levels]


def says(result, words):
    return any(words in reason for reason in result.recommendation.reasons)


def sharing(streams):
    """An engine that gains nothing from batching."""
    return 0.01 * streams


@pytest.fixture(autouse=True)
def fewer_readings(monkeypatch):
    """Each costs real time, and these engines run for minutes of scripted time."""
    monkeypatch.setattr("homeserve.loadgen.watch.INTERVAL_S", 1.6)


def test_a_full_run_measures_both_ways_and_proves_its_limits(bench, tmp_path):
    run = bench(quick=False, minutes=0.2, levels=(1, 2, 4))
    result = run.run()
    assert (levels(result), result.stopped_by) == ([1, 2, 4], None)
    assert [level.gain for level in result.levels] == approx([1, 2, 4], rel=0.01)
    assert len({(level.requests, level.output_tokens) for level in result.levels}) == 1
    plays = run.launched[1:-1]
    for continuous, static in zip(plays[::2], plays[1::2], strict=True):
        assert static == continuous.model_copy(update={"batching": "static"}) != continuous
    assert all(level.static.completed for level in result.levels)

    chosen = result.recommendation
    assert (chosen.slots, chosen.context, chosen.pool) == (4, CONTEXT, 4 * CONTEXT)
    assert (chosen.proven, chosen.meets_targets, chosen.batching_pays) == (True, True, True)
    full = result.worst_cases[0].measurement
    assert [sample.prompt_tokens + sample.output_tokens for sample in full.samples] == approx(
        [CONTEXT] * 4, rel=0.01
    )
    saved = draft_config(tmp_path / "config.yaml", chosen.config_changes()).settings
    assert (saved.limits.slots, saved.proof.context) == (4, CONTEXT)

    announced = next(event for event in run.progress if event.text.startswith("Worst case"))
    assert announced.done_requests == 0 < announced.left_s
    assert not run.running


def test_time_left_is_close_when_the_levels_take_as_long_as_forecast(bench):
    run = bench(engine={"reply_token_s": sharing}, all_levels=True)
    result = run.run()
    for event in (event for event in run.progress if event.left_s is not None):
        assert event.elapsed_s + event.left_s == approx(result.elapsed_s, rel=0.25)


def test_quick_ends_within_a_minute_on_a_slow_box_and_proves_nothing(bench):
    slow = {"prompt_token_s": 0.004, "reply_token_s": lambda streams: 0.015 * streams}
    result = bench(engine=slow, workload=workload(reply_tokens=100), all_levels=True).run()
    assert result.elapsed_s < 60
    assert (result.worst_cases, result.recommendation.proven) == ([], False)
    assert result.recommendation.config_changes()["proof"] is None
    assert says(result, "unproven")
    assert "were cut to" in result.notes[0]
    assert result.recommendation.step_tokens == 64


@pytest.mark.parametrize(
    ("rule", "arguments"),
    [
        ("memory_margin", {"engine": lambda s: {"free_ram_bytes": lambda _: GIB // s.limits.slots}}),
        ("out_of_memory", {"engine": lambda s: {"dies_above_tokens": 150 if s.limits.slots > 1 else 10**6}}),
        ("out_of_memory", {"loads_up_to": 2}),
        ("first_token", {"engine": lambda s: {"prompt_token_s": 0.1 if s.limits.slots > 2 else 0.0001}}),
        ("reading_speed", {"engine": {"reply_token_s": lambda streams: 0.25 if streams > 2 else 0.05}}),
        (
            "p95_time",
            {
                "engine": {"reply_token_s": lambda streams: 16 if streams > 2 else 0.05},
                "workload": workload("background", reply_tokens=2),
            },
        ),
        (
            "errors",
            {"engine": lambda s: {"replies": [*hello(), Reply(status=429, body={})] * (s.limits.slots > 2)}},
        ),
    ],
)
def test_each_rule_stops_the_climb_and_is_named(bench, rule, arguments):
    result = bench(**arguments).run()
    assert (result.stopped_by.rule, result.stopped_by.concurrency) == (rule, 4)
    assert 8 not in levels(result)
    assert result.recommendation.slots == 2
    assert says(result, result.stopped_by.reason)


def hello():
    return [Reply([(0, {"choices": [{"finish_reason": "stop"}]})])]


@pytest.mark.parametrize(
    ("profile", "stopped_at", "slots"),
    [("household", 4, 4), ("throughput", 4, 1), ("solo", 2, 1), ("cautious", 2, 2)],
)
def test_flat_throughput_stops_the_climb_and_is_said_plainly(bench, profile, stopped_at, slots):
    result = bench(profile=profile, engine={"reply_token_s": sharing, "prompt_token_s": 0}).run()
    assert (result.stopped_by.rule, result.stopped_by.concurrency) == ("no_gain", stopped_at)
    assert (result.recommendation.slots, result.recommendation.batching_pays) == (slots, False)
    assert says(result, "Batching does not pay")
    assert " ".join(result.recommendation.reasons).count(result.stopped_by.reason) == 1


@pytest.mark.parametrize(
    ("profile", "slots"), [("household", 8), ("throughput", 8), ("solo", 1), ("cautious", 2)]
)
def test_each_objective_makes_its_own_choice_where_batching_pays(bench, profile, slots):
    assert bench(profile=profile).run().recommendation.slots == slots


def test_a_gain_within_the_measured_noise_is_none(bench):
    def unsteady(settings):
        slowness = 1.3 if settings.batching == "static" else 1
        return {"reply_token_s": lambda streams: 0.05 * streams**0.75 * slowness, "prompt_token_s": 0}

    run = bench(profile="solo", engine=unsteady, quick=False, minutes=0.3)
    result = run.do(run.tuning.measure())
    assert result.noise == approx(0.23, abs=0.01)
    assert (result.levels[1].gain, result.stopped_by.rule) == (approx(1.19, abs=0.02), "no_gain")


def test_all_levels_passes_missed_targets_but_not_memory(bench):
    result = bench(engine={"prompt_token_s": 0.07}, all_levels=True, loads_up_to=4, minutes=20).run()
    assert (levels(result), result.stopped_by.rule) == ([1, 2, 4], "out_of_memory")
    assert (result.recommendation.slots, result.recommendation.meets_targets) == (1, False)
    assert says(result, "No level met the targets")


def test_each_further_slot_costs_context_until_none_is_left(bench):
    box = bench().box
    tight = plan_for(box.planner, box.settings, 2, CONTEXT).host
    run = bench(free_bytes=tight.needed_bytes - tight.host_cache_bytes)
    result = run.run()
    contexts = [fit.largest_context or 0 for fit in result.fits]
    assert contexts == sorted(contexts, reverse=True)
    assert (levels(result), result.stopped_by.rule) == ([1, 2], "memory_margin")
    with pytest.raises(HomeserveError, match="Does not fit"):
        run.tuning.choose(8, CONTEXT)


def test_a_model_that_cannot_fit_is_refused_before_anything_starts(bench):
    with pytest.raises(HomeserveError, match="Does not fit"):
        bench(free_bytes=10 * MIB)


def test_limits_that_load_but_die_when_full_are_stepped_down(bench):
    """Scratch memory that grows with depth: eight short prompts fit, and eight nearly full ones do not."""
    run = bench(engine={"dies_above_tokens": 9000})
    assert run.run().recommendation.slots == 8
    chosen = run.do(run.tuning.prove(run.tuning.result.recommendation.limits))
    tried = [(case.limits.context, case.outcome) for case in run.tuning.result.worst_cases]
    assert tried == [(2048, "failed"), (1536, "failed"), (1024, "passed")]
    assert (chosen.slots, chosen.context, chosen.proof.context) == (8, 1024, 1024)
    assert says(run.tuning.result, "the worst case failed at 1,536")


def test_a_worst_case_that_eats_the_headroom_fails_too(bench):
    run = bench(engine={"free_ram_bytes": lambda held: GIB - held * 200_000})
    chosen = run.do(run.tuning.prove(run.tuning.choose(2).limits))
    assert (chosen.proven, chosen.context) == (True, 1536)


def test_fewer_slots_than_asked_for_is_noticed_and_proves_nothing(bench):
    run = bench(engine={"slots": 1}, levels=(1, 4))
    assert "the most replies ever written at the same time was 1" in run.run().notes[0]
    chosen = run.do(run.tuning.prove(run.tuning.choose(4).limits))
    assert not chosen.proven
    assert says(run.tuning.result, "Only 1 of 4 slots")


def test_another_level_is_explained_by_what_it_costs(bench):
    run = bench(levels=(1, 2, 4))
    run.run()
    assert run.tuning.choose(2).reasons[0].startswith("From 4 to 2 slots: total 79 → 39 tokens/s")
    assert run.tuning.choose(6).meets_targets is None


def test_fixed_arrivals_get_the_fewest_slots_that_serve_them(bench):
    together = [{"class": "voice", "prompt_tokens": 20, "reply_tokens": 30, "at_s": 0}] * 3
    result = bench(workload=Workload(arrivals="scripted", requests=together)).run()
    assert [level.meets_targets for level in result.levels] == [False, False, True, True]
    assert result.recommendation.slots == 4


def test_cancelling_keeps_the_finished_levels(bench):
    run = bench()

    async def cancel_during_level_4():
        task = asyncio.create_task(run.tuning.run())
        while not any(settings.limits.slots == 4 for settings in run.launched):
            await asyncio.sleep(0.1)
        task.cancel()
        await asyncio.wait([task])

    run.do(cancel_during_level_4())
    assert (levels(run.tuning.result), run.tuning.result.recommendation.slots, run.running) == ([1, 2], 2, [])
