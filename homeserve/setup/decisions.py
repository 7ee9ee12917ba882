"""The state of `homeserve setup`: the choices so far. The wizard and `--yes` drive it. It saves nothing."""

import os
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from homeserve.access import Key, KeyStore
from homeserve.client import Endpoint
from homeserve.config import paths
from homeserve.config.addresses import is_loopback
from homeserve.config.dotted import flatten
from homeserve.config.load import LoadedConfig, load_settings
from homeserve.config.settings import Settings, Use
from homeserve.config.write import Draft, draft_config
from homeserve.history.store import read_records
from homeserve.loadgen.recorded import OverlapStats, read_overlap_stats, recorded_workload
from homeserve.loadgen.workload import Workload
from homeserve.models.sharing import file_of, identity
from homeserve.setup import uses
from homeserve.setup.offers import experts_for_the_card
from homeserve.setup.pinned import PinnedLimits
from homeserve.setup.sharing import Sharing
from homeserve.sizing.estimate import Estimate
from homeserve.tuning.capacity import BoxCapacity, check_running_daemon
from homeserve.tuning.objective import Objective, ReplayOptions, load_objective
from homeserve.tuning.progress import OnProgress, ReplayProgress
from homeserve.tuning.proof import current_proof, differences
from homeserve.tuning.result import CandidateLimits, Recommendation
from homeserve.tuning.run import Tuning
from homeserve.tuning.slots import choose_slots
from homeserve.values.errors import HomeserveError

_SAVED_IF_CHANGED = (
    # The limits were sized with these.
    *("device", "threads", "batching", "projector", "models.", "gpu.", "memory."),
    "listen.port",  # apps are told this port
)
"""Settings that are saved whenever they differ from the file, even if a flag or a variable set them."""


class Setup:
    """The owner's choices, starting from the current config. Changing one discards the measurements."""

    def __init__(
        self, path: Path | None, overrides: Mapping[str, object], options: ReplayOptions, afresh: bool = False
    ) -> None:
        """Load the config at `path`. With `afresh`, ignore the limits in it."""
        self.path = paths.config_path(path)
        self.options = options
        self._changes = {key: value for key, value in overrides.items() if value is not None}
        self.loaded: LoadedConfig = load_settings(self.path, self._changes, missing_ok=True)
        self._present = load_settings(self.path, missing_ok=True)
        self.uses: frozenset[Use] | None = None
        """What the box is used for. While None, the benchmark has every kind of request and adds no model."""
        self.present_uses: frozenset[Use] = frozenset()
        self.present_embedder: str | None = None
        self.embedder = uses.embedders()[0].name
        """The embedding model to add for documents, if the config has none."""
        self.overlap: OverlapStats | None = None
        self.recorded: Workload | None = None
        """A workload made from the busiest stretch of the history, if there is any history."""
        self.plays_recorded = False
        self.sharing = Sharing(network=not is_loopback(self.settings.listen.host))
        self.on_progress: OnProgress | None = None
        self.tuning: Tuning | None = None
        self.chosen: Recommendation | None = None
        self._box: BoxCapacity | None = None
        self._use_changes: dict[str, object] = {}
        self._from_flags = PinnedLimits.given(self.loaded, with_file=False)
        self._from_file = self._from_flags if afresh else PinnedLimits.given(self.loaded, with_file=True)
        self.pinned = self._starting_limits()
        check_can_save(self.path, self.settings)

    @property
    def settings(self) -> Settings:
        return self.loaded.settings

    @property
    def objective(self) -> Objective:
        return load_objective(self.settings.profile)

    @property
    def keys(self) -> list[Key]:
        return KeyStore(self.loaded.state_dir).read()

    def change(self, changes: Mapping[str, object]) -> None:
        """Override settings, keyed like "memory.kv_type". None removes an override."""
        before, loaded = (
            self.settings,
            load_settings(self.path, self._changes | dict(changes), missing_ok=True),
        )
        self._changes, self.loaded = dict(loaded.overrides), loaded
        if (before.model, before.profile) != (self.settings.model, self.settings.profile):
            self.pinned = self._starting_limits()
        if before != self.settings:
            self.forget_measurements()

    def forget_measurements(self) -> None:
        self.tuning = self.chosen = None

    def _starting_limits(self) -> PinnedLimits:
        """Return the limits to start with. The file's apply only to its own model and profile."""
        now, present = self.settings, self._present.settings
        same = now.profile == present.profile and file_of(now.model) == file_of(present.model)
        return self._from_file if same else self._from_flags

    # Uses and request history

    def read_household(self) -> None:
        """Read the current uses, embedder and request history. Blocks. A damaged history is ignored."""
        self.present_uses = uses.present_uses(self._present)
        self.present_embedder = uses.present_embedder(self._present.settings)
        with suppress(HomeserveError):
            records = read_records(self.loaded.state_dir)
            if self.overlap is None and (overlap := read_overlap_stats(records)):
                self.recorded, self.overlap = recorded_workload(records), overlap
                self.plays_recorded = overlap.rarely_overlap

    def set_uses(self, chosen: Collection[Use]) -> None:
        """Set what the box is for. Call this after `read_household` and before `read_box`."""
        if not chosen:
            raise HomeserveError("Keep at least one use: the replay needs something to play.")
        changes = uses.changes_for(
            chosen, self._present.settings, None if self.present_embedder else self.embedder
        )
        self.change(dict.fromkeys(self._use_changes) | changes)
        if self.uses != frozenset(chosen):
            self.forget_measurements()
        self.uses, self._use_changes = frozenset(chosen), changes

    @property
    def workload(self) -> Workload:
        if self.plays_recorded and self.recorded:
            return self.recorded
        return uses.workload_for(self.uses or uses.USES)

    # The model

    @property
    def names_a_model(self) -> bool:
        """Whether the owner chose the model, by a flag, a variable, the file or the wizard."""
        return "model" in self.settings.model_fields_set

    def read_box(self, model: str) -> BoxCapacity:
        """Size a model on this box, without choosing it yet: `use_box` does that. Blocks."""
        # Size with an f16 cache, which every model supports. The planner derives other types from it.
        changes = self._changes | {"model": model, "memory.kv_type": "f16"}
        if identity(model) == identity(self.settings.model):
            changes["model"] = self.settings.model  # as the owner wrote it
        elif file_of(model) != file_of(self.settings.model):
            changes["gpu.experts_in_ram"] = None  # the current value was for another model
        box = BoxCapacity.read(load_settings(self.path, changes, missing_ok=True).settings)
        if moved := experts_for_the_card(box.planner, box.settings):
            box = BoxCapacity.read(box.settings.changed(moved), box.machine)
        if box.planner.loads is False:
            raise HomeserveError(box.planner.notes[-1])
        return box

    def use_box(self, box: BoxCapacity) -> None:
        supported = box.planner.shape.cache.supports(self.settings.memory.kv_type)
        changes = {"model": box.settings.model, "gpu.experts_in_ram": box.settings.gpu.experts_in_ram}
        self.change(changes | ({} if supported else {"memory.kv_type": "f16"}))
        self._box = box

    @property
    def box(self) -> BoxCapacity:
        assert self._box is not None, "a model is chosen first"
        limits = {"limits.slots": 1, "limits.context": None, "limits.pool": None}
        return replace(self._box, settings=self.settings.changed(limits))

    # Memory

    @property
    def limits(self) -> CandidateLimits:
        """The limits so far: those that the owner set, and the largest that fit for the rest."""
        usual = self.objective.start_slots
        rare = self.overlap.enough_slots if self.overlap and self.overlap.rarely_overlap else usual
        return self.pinned.limits(self.box, self.objective, min(usual, rare))

    @property
    def keeps_files_limits(self) -> bool:
        return self.pinned.complete and self.pinned == self._from_file != self._from_flags

    def pin(self, pinned: PinnedLimits) -> None:
        if pinned != self.pinned:
            self.pinned = pinned
            self.forget_measurements()

    def give_up_unfit_limits(self) -> str | None:
        """Drop the config file's limits if they do not fit, and return a warning. For `setup --yes`."""
        if self.pinned == self._from_flags or (estimate := self.estimate()).fits:
            return None
        self.pin(self._from_flags)
        return f"The config's limits are replaced. {estimate.summary}"

    def estimate(self) -> Estimate:
        return self.box.estimate(self.limits)

    def make_it_fit(self) -> str:
        """Apply the estimate's first piece of advice, and return a sentence on what that costs."""
        estimate = self.estimate()
        advice = next(iter(estimate.advice), None)
        if advice is None:
            raise HomeserveError(estimate.last_resort)
        params = Estimate(estimate.planner, estimate.settings.changed(advice.changes)).params
        others = {key: value for key, value in advice.changes.items() if not key.startswith("limits.")}
        self.change({key: "auto" if value is None else value for key, value in others.items()})
        self.pin(self.pinned.fixed_at(params.slots, params.context_tokens, params.pool_tokens))
        return f"{advice.title}: {advice.price}."

    # The benchmark (`replay`) and the worst-case load test (`prove`)

    def check_box_is_free(self) -> str | None:
        """Raise if the owner's daemon holds the GPU. Return a warning if it is otherwise awake. Blocks."""
        return check_running_daemon(self._present)

    def unload_daemon(self) -> bool:
        """Ask the running daemon to unload its models. Return False if some are still busy. Blocks."""
        return not Endpoint.local(self._present).post_json("/unload", {"model": ""})["busy"]

    def new_tuning(self) -> Tuning:
        options = replace(
            self.options,
            workload=self.workload,
            levels=tuple(sorted({*self.options.levels, self.limits.slots})),
            context_tokens=self.pinned.context_tokens,
            pool_tokens=self.pinned.pool_tokens,
        )
        self.forget_measurements()
        self.tuning = Tuning(self.box, options, self._report)
        return self.tuning

    @property
    def recommended_slots(self) -> int | None:
        """The number of slots that the benchmark recommends, or None if it was skipped."""
        chosen = choose_slots(self.tuning.result, self.objective) if self.tuning else None
        return chosen.slots if chosen else None

    @property
    def default_slots(self) -> int:
        """The number of slots to preselect: the owner's, else the benchmark's, else the memory estimate's."""
        return self.pinned.slots or self.recommended_slots or self.limits.slots

    def choose(self, slots: int) -> Recommendation:
        """Return the limits for these slots. Raise if they do not fit, or failed the worst-case load test."""
        tuning = self.tuning or self.new_tuning()
        if runs := [run for run in tuning.result.worst_cases if run.limits.slots == slots]:
            if runs[-1].outcome == "failed":
                raise HomeserveError(f"{runs[-1].limits} failed the worst case. {runs[-1].reason}")
            return tuning.explain(runs[-1].limits)
        if not (self.pinned.complete and slots == self.pinned.slots):
            return self._with_standing_proof(tuning.choose(slots))
        if not (estimate := self.estimate()).fits:
            raise estimate.refusal()
        return self._with_standing_proof(tuning.explain(self.limits))

    def _with_standing_proof(self, choice: Recommendation) -> Recommendation:
        """Mark the choice as tested if the load test that the config records still covers it."""
        box, proof = self.box, self._present.settings.proof
        if proof is None:
            return choice
        estimate = box.estimate(choice.limits)
        today = current_proof(estimate.settings, box.combined, box.machine, {box.model.name: estimate.params})
        if differences(proof, today):
            return choice
        reasons = [*choice.reasons[:-1], f"The proof of {proof.date} holds for these limits."]
        return choice.model_copy(update={"proven": True, "proof": proof, "reasons": reasons})

    async def prove(self, slots: int) -> Recommendation:
        """Run the worst-case load test, lowering the limits until they pass. Raise if the lowest fail."""
        tuning = self.tuning or self.new_tuning()
        await tuning.probe()
        return self.choose((await tuning.prove(self.choose(slots).limits)).slots)

    def _report(self, progress: ReplayProgress) -> None:
        if self.on_progress:
            self.on_progress(progress)

    # The file

    def draft(self) -> Draft:
        assert self.chosen is not None, "limits are chosen first"
        settings, chosen = self.settings, self.chosen
        changes = {"model": settings.model, "profile": settings.profile, **chosen.config_changes()}
        if self.uses and self.uses != self.present_uses:
            changes["uses"] = [use for use in uses.USES if use in self.uses]
        if chosen.pool == self._present.settings.limits.pool:
            changes["limits.pool"] = chosen.pool  # keep an explicit pool, even if it equals slots × context
        if (listen := self.sharing.listen(settings.listen)) != settings.listen:
            changes["listen.host"] = listen.host
        meant = dict(flatten(draft_config(self.path, changes).settings.model_dump()))
        for key, value in flatten(settings.model_dump()):
            if key.startswith(_SAVED_IF_CHANGED) and value != meant.get(key):
                changes[key] = value
        if changes.get("projector") == "off" and not uses.can_see(
            settings.changed({"projector": meant["projector"]})
        ):
            del changes["projector"]  # the model has no projector to turn off
        return draft_config(self.path, changes)


def check_can_save(path: Path, settings: Settings) -> None:
    """Raise now if the config could not be saved later, so that minutes of measuring are not lost."""
    draft_config(path, {"profile": settings.profile, "limits.slots": 1, "proof": None})
    folder = next(parent for parent in path.parents if os.access(parent, os.F_OK))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise HomeserveError(
            f"Cannot save {path}: {folder} is not a folder that you may write to. "
            "Check its rights, or save elsewhere with --config."
        )
