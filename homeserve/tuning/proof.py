"""The proof: a record of the set-up that passed the worst case, and the changes that invalidate it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import asdict, replace
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any

from homeserve.config.settings import Proof, ProvenModel, Settings
from homeserve.hardware import Machine
from homeserve.hardware.build import describe_build
from homeserve.hardware.device import choose_device
from homeserve.models.locate import local_path
from homeserve.sizing.cache import BLOCK_BYTES, is_quantized
from homeserve.sizing.combined import CombinedPlan, SizedModel
from homeserve.values.engine import EngineParams
from homeserve.values.text import format_bytes

_SAFE_TO_LOWER = {
    "slots": "`limits.slots`",
    "context_tokens": "`limits.context`",
    "pool_tokens": "`limits.pool`",
    "sequences": "the number of slots and spare sequences",
    "step_tokens": "`limits.step_tokens`",
    "threads": "`threads`",
    "host_cache_bytes": "`memory.host_cache_bytes`",
    "expert_cache_bytes": "`gpu.expert_cache_bytes`",
    "draft_rows": "the most drafted tokens in a step",
    "rollback_tokens": "the number of states kept to undo a draft",
    "mtp_head": "drafting by the model's own head",
    "picture_tokens": "the most tokens in a picture",
    "store_rows": "the number of picture tokens kept encoded",
}
"""Fields of EngineParams for which a lower value keeps a proof valid, with their names for the owner.

A change to any other field invalidates it, so that fields added later are covered.
"""
_OTHER_NAMES = {
    "kv_type": "`memory.kv_type`",
    "draft_model": "the draft model",
    "draft_kind": "the draft model's kind",
    "gpu": "running on a GPU",
    "cards": "the choice of cards",
    "split": "`gpu.split`",
    "gpu_layers": "`gpu.layers`",
    "ram_expert_layers": "`gpu.experts_in_ram`",
    "remote": "`gpu.remote`",
    "projector": "the projector",
    "encodes_on": "the place where pictures are encoded",
}


def describe_engine(machine: Machine) -> str:
    return f"llama-cpp-python {version('llama-cpp-python')} ({describe_build(machine)})"


def describe_device(settings: Settings, machine: Machine) -> str:
    choice = choose_device(settings.device, machine)
    return (", ".join(card.name for card in choice.cards) or settings.device) if choice.gpu else "cpu"


def current_proof(
    settings: Settings,
    combined: CombinedPlan,
    machine: Machine,
    running: Mapping[str, EngineParams] | None = None,
) -> Proof:
    """Describe the current set-up as a proof. `running` has what a daemon really loaded, by model."""

    def describe(model: SizedModel) -> ProvenModel:
        own, params = settings.for_model(model.entry), (running or {}).get(model.name, model.plan.params)
        if own.gpu.expert_cache_bytes is None:  # it follows the card's free memory, and so always fits
            params = replace(params, expert_cache_bytes=0)
        return ProvenModel(
            model=_identity(model.info.name, model.info.file_bytes),
            device=describe_device(own, machine),
            geometry=_with_identities(params),
            host_cache_set=own.memory.host_cache_bytes is not None,
        )

    default = describe(combined.default)
    assert default.geometry
    return Proof(
        **dict(default),
        engine=describe_engine(machine),
        slots=default.geometry.slots,
        context=default.geometry.context_tokens,
        date=date.today().isoformat(),
        headroom_bytes=settings.memory.headroom_bytes,
        models={model.entry: describe(model) for model in combined.models if model.entry},
    )


def _identity(name: str, file_bytes: int) -> str:
    """Identify a file by name and size, since two quantisations may be saved under one name."""
    return f"{name} ({file_bytes:,} bytes)"


def _with_identities(params: EngineParams) -> EngineParams:
    """Replace the draft model's and projector's paths by name and size, so that moving them is harmless."""
    draft, vision = params.draft_model, params.vision
    return replace(
        params,
        draft_model=draft and _file_identity(Path(draft), draft),
        vision=vision
        and replace(vision, projector=_file_identity(local_path(vision.projector), vision.projector)),
    )


def _file_identity(path: Path | None, reference: str) -> str:
    with suppress(OSError):  # it may not have been downloaded yet
        return _identity(path.stem, path.stat().st_size) if path else reference
    return reference


def differences(proof: Proof, today: Proof) -> list[str]:
    """List, in words, each change since the proof that could need more memory."""
    found = list(_model_differences(proof, today))
    if proof.engine != today.engine:
        found.append(_describe_change("the engine", proof.engine, today.engine))
    if proof.geometry is None:
        found += _legacy_differences(proof, today)
    elif (today.headroom_bytes or 0) > (proof.headroom_bytes or 0):
        found.append(
            _describe_change("`memory.headroom_bytes`", proof.headroom_bytes or 0, today.headroom_bytes)
        )
    for name, model in today.models.items():
        if name in proof.models:
            found += (
                f"for `models.{name}`, {each}" for each in _model_differences(proof.models[name], model)
            )
        else:
            found.append(f"`models.{name}` has been added")
    return found


def _legacy_differences(proof: Proof, today: Proof) -> Iterator[str]:
    """Compare with a proof from release 0.1.0, which holds only slots and context, with a full pool."""
    assert today.geometry
    proven = {
        "slots": proof.slots,
        "context_tokens": proof.context,
        "pool_tokens": proof.slots * proof.context,
    }
    for part, was in proven.items():
        if (now := getattr(today.geometry, part)) > was:
            yield _describe_change(_SAFE_TO_LOWER[part], was, now)


def _model_differences(proven: ProvenModel, today: ProvenModel) -> Iterator[str]:
    for name in ("model", "device"):
        if getattr(proven, name) != getattr(today, name):
            yield _describe_change(f"the {name}", getattr(proven, name), getattr(today, name))
    if not (proven.geometry and today.geometry):
        return
    before, after = _flatten(proven.geometry), _flatten(today.geometry)
    if not (proven.host_cache_set or today.host_cache_set):
        del after["host_cache_bytes"]
    for part, now in after.items():
        if (
            part in before
            and now != before[part]
            and not _needs_less(part, before[part], now, today.geometry)
        ):
            yield _describe_change((_SAFE_TO_LOWER | _OTHER_NAMES).get(part, part), before[part], now)


def _flatten(params: EngineParams) -> dict[str, Any]:
    """Flatten the parameters into one dict. The picture encoder's are there only with a projector."""
    parts: dict[str, Any] = asdict(params) | asdict(params.placement) | {"projector": None}
    del parts["placement"], parts["vision"]
    if vision := params.vision:
        cards = vision.placement.cards or ("the GPU",)
        parts |= {
            "projector": vision.projector,
            "picture_tokens": vision.picture_tokens,
            "store_rows": vision.store_rows,
            "encodes_on": cards if vision.placement.gpu else "the CPU",
        }
    return parts | ({"gpu_layers": "all"} if parts["gpu_layers"] is None else {})


def _needs_less(part: str, was: Any, now: Any, params: EngineParams) -> bool:
    """Return whether changing this field from `was` to `now` cannot need more memory.

    Layers moved either way need more of one memory, and a GPU needs room to unpack a quantized cache.
    """
    if part == "kv_type":
        newly_unpacked = params.placement.offloads and is_quantized(now) and not is_quantized(was)
        return BLOCK_BYTES[now] < BLOCK_BYTES[was] and not newly_unpacked
    return bool(now < was) if part in _SAFE_TO_LOWER else now is None


def _describe_change(name: str, was: object, now: object) -> str:
    def show(value: object) -> str:
        if isinstance(value, bool):
            return "on" if value else "off"
        if isinstance(value, int):
            return format_bytes(value) if "_bytes" in name else f"{value:,}"
        return (", ".join(map(str, value)) if isinstance(value, tuple) else str(value or "")) or "none"

    return f"{name} was {show(was)} and is now {show(now)}"
