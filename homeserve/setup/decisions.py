"""What `homeserve setup` has decided so far. The wizard and `--yes` both drive it; only `save` writes."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from homeserve.config import paths
from homeserve.config.dotted import flatten
from homeserve.config.load import LoadedConfig, load_settings
from homeserve.config.settings import Settings
from homeserve.config.write import Draft, draft_config
from homeserve.history.store import read_records
from homeserve.loadgen.recorded import Habits, read_habits, recorded_workload
from homeserve.loadgen.workload import Workload, load_workload
from homeserve.sizing.estimate import Estimate
from homeserve.tuning.capacity import BoxCapacity, Wanted, check_service
from homeserve.tuning.objective import load_objective
from homeserve.tuning.options import ReplayOptions
from homeserve.tuning.progress import OnProgress, ReplayProgress
from homeserve.tuning.result import CandidateLimits, Recommendation
from homeserve.tuning.run import Tuning
from homeserve.tuning.slots import choose_slots
from homeserve.values.errors import HomeserveError
from homeserve.values.jobs import RequestClass

_SHORTEST_DEFAULT_TOKENS = 1024
_PROVEN_WITH = ("device", "threads", "batching", "gpu.", "memory.")
"""The limits hold only under these, so they are saved even if a flag or a variable gave them."""


class Setup:
    """Changing an earlier decision forgets what was measured under it."""

    def __init__(self, path: Path | None, overrides: Mapping[str, object], options: ReplayOptions) -> None:
        self.path = paths.config_path(path)
        self.options = options
        self._changes = {key: value for key, value in overrides.items() if value is not None}
        self.loaded: LoadedConfig = load_settings(self.path, self._changes, missing_ok=True)
        self.habits: Habits | None = None
        self.recorded: Workload | None = None
        """The busiest stretch of the history, if there is one."""
        self.uses: frozenset[RequestClass] = frozenset(self.settings.classes)
        self.plays_recorded = False
        self.on_progress: OnProgress | None = None
        self.tuning: Tuning | None = None
        self.chosen: Recommendation | None = None
        self._box: BoxCapacity | None = None
        self._slots: int | None = None
        self._context_tokens = self.settings.limits.context if "limits.context" in self._changes else None
        check_can_save(self.path, self.settings)

    @property
    def settings(self) -> Settings:
        return self.loaded.settings

    @property
    def names_a_model(self) -> bool:
        """By a flag, a variable, the file or a choice, and not just by default."""
        return "model" in self.settings.model_fields_set

    def change(self, changes: Mapping[str, object]) -> None:
        """Keyed like "memory.kv_type". None returns a setting to what the file or the profile says."""
        loaded = load_settings(self.path, self._changes | dict(changes), missing_ok=True)
        if loaded.settings != self.settings:
            self.forget_measurements()
        self._changes, self.loaded = dict(loaded.overrides), loaded

    def forget_measurements(self) -> None:
        self.tuning = self.chosen = None

    # The model

    def read_box(self, model: str) -> BoxCapacity:
        """Blocks, and changes nothing: pass the answer to `use_box`."""
        # Every model can have an f16 cache, and the planner then answers for any other.
        changes = self._changes | {"model": model, "memory.kv_type": "f16"}
        box = BoxCapacity.read(load_settings(self.path, changes, missing_ok=True).settings)
        if box.planner.loads is False:
            raise HomeserveError(box.planner.notes[-1])
        return box

    def use_box(self, box: BoxCapacity) -> None:
        if self._box and box.settings.model != self.settings.model:
            self._slots = self._context_tokens = None  # they suited the other model
        supported = box.planner.shape.cache.supports(self.settings.memory.kv_type)
        self.change({"model": box.settings.model, **({} if supported else {"memory.kv_type": "f16"})})
        self._box = box

    @property
    def box(self) -> BoxCapacity:
        assert self._box is not None, "a model is chosen first"
        limits = {"limits.slots": 1, "limits.context": None, "limits.pool": None}
        return replace(self._box, settings=self.settings.changed(limits))

    # The household

    def read_history(self) -> None:
        """Blocks. A damaged history only means that there is no recorded replay to offer."""
        if self.habits:
            return
        with suppress(HomeserveError):
            records = read_records(self.loaded.state_dir)
            if habits := read_habits(records):
                self.recorded, self.habits = recorded_workload(records), habits
                self.plays_recorded = habits.rarely_overlap

    def set_uses(self, uses: Collection[RequestClass], plays_recorded: bool) -> None:
        if not uses:
            raise HomeserveError("Keep at least one use: the replay needs something to play.")
        self.uses, self.plays_recorded = frozenset(uses), plays_recorded
        self.forget_measurements()

    @property
    def workload(self) -> Workload:
        if self.plays_recorded and self.recorded:
            return self.recorded
        household = load_workload("household")
        kinds = tuple(kind for kind in household.requests if kind.request_class in self.uses)
        return household.model_copy(update={"requests": kinds})

    # Memory

    @property
    def slots(self) -> int:
        """The owner's wish. A replay may recommend another number."""
        usual = load_objective(self.settings.profile).start_slots
        rare = self.habits.enough_slots if self.habits and self.habits.rarely_overlap else usual
        return self._slots or min(usual, rare)

    @property
    def _fitted(self) -> CandidateLimits | None:
        wanted = Wanted.of(load_objective(self.settings.profile), self._context_tokens)
        return self.box.fit(self.slots, self.settings.limits.step_tokens, wanted).limits

    @property
    def context_tokens(self) -> int:
        """The owner's wish, else the most that is wanted and fits."""
        fitted = self._fitted
        tokens = self._context_tokens or max(fitted.context if fitted else 0, _SHORTEST_DEFAULT_TOKENS)
        return min(tokens, self.box.planner.shape.trained_tokens or tokens)

    def set_limits(self, slots: int, context_tokens: int) -> None:
        self._slots, self._context_tokens = slots, context_tokens
        self.forget_measurements()

    def estimate(self) -> Estimate:
        box, fitted = self.box, self._fitted
        if fitted and fitted.context == self.context_tokens:
            return box.estimate(fitted)
        tokens = self.context_tokens
        limits = {"limits.slots": self.slots, "limits.context": tokens, "limits.pool": tokens}
        return Estimate(box.planner, box.settings.changed(limits))

    def make_it_fit(self) -> str:
        """Takes the estimate's first advice, and says what that cost."""
        estimate = self.estimate()
        advice = next(iter(estimate.advice), None)
        if advice is None:
            raise HomeserveError(estimate.last_resort)
        geometry = Estimate(estimate.planner, estimate.settings.changed(advice.changes)).geometry
        others = {key: value for key, value in advice.changes.items() if not key.startswith("limits.")}
        self.change({key: "auto" if value is None else value for key, value in others.items()})
        self.set_limits(geometry.slots, geometry.context_tokens)
        return f"{advice.title}: {advice.price}."

    # The replay and the proof

    def check_box_is_free(self) -> str | None:
        """Blocks. Raises if the owner's daemon holds the GPU; else a caveat, if it runs at all."""
        return check_service(self.loaded)

    def new_tuning(self) -> Tuning:
        levels = tuple(sorted({*self.options.levels, self.slots}))
        options = replace(
            self.options, workload=self.workload, levels=levels, context_tokens=self._context_tokens
        )
        self.forget_measurements()
        self.tuning = Tuning(self.box, options, self._report)
        return self.tuning

    @property
    def recommended_slots(self) -> int:
        """By the replay, or by the owner's own wish if it was skipped."""
        objective = load_objective(self.settings.profile)
        return (self.tuning and choose_slots(self.tuning.result, objective)) or self.slots

    def choose(self, slots: int) -> Recommendation:
        """Raises if these slots cannot fit, by the estimate or by a worst case that failed."""
        tuning = self.tuning or self.new_tuning()
        runs = [run for run in tuning.result.worst_cases if run.limits.slots == slots]
        if runs and runs[-1].outcome == "failed":
            raise HomeserveError(f"{runs[-1].limits} failed the worst case. {runs[-1].reason}")
        return tuning.explain(runs[-1].limits) if runs else tuning.choose(slots)

    async def prove(self, slots: int) -> Recommendation:
        """May step down to lower limits. Raises if even the lowest fail."""
        tuning = self.tuning or self.new_tuning()
        await tuning.probe()
        return self.choose((await tuning.prove(self.choose(slots).limits)).slots)

    def _report(self, progress: ReplayProgress) -> None:
        if self.on_progress:
            self.on_progress(progress)

    # Saving

    def draft(self) -> Draft:
        assert self.chosen is not None, "limits are chosen first"
        settings = self.settings
        changes = {"model": settings.model, "profile": settings.profile, **self.chosen.config_changes()}
        meant = dict(flatten(draft_config(self.path, changes).settings.model_dump()))
        for key, value in flatten(settings.model_dump()):
            if key.startswith(_PROVEN_WITH) and value != meant[key]:
                changes[key] = value
        return draft_config(self.path, changes)


def check_can_save(path: Path, settings: Settings) -> None:
    """First, so that minutes of measuring are not lost at the last step."""
    draft_config(path, {"profile": settings.profile, "limits.slots": 1, "proof": None})
    folder = next(parent for parent in path.parents if os.access(parent, os.F_OK))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise HomeserveError(
            f"Cannot save {path}: {folder} is not a folder that you may write to. "
            "Check its rights, or save elsewhere with --config."
        )
