"""Every model together, as `estimate --json` and `models --json` print it. Field names are public."""

from dataclasses import asdict

from homeserve.sizing.combined import CombinedPlan, SizedModel


def combined_json(combined: CombinedPlan) -> dict[str, object]:
    """To be laid over the default model's estimate, whose verdict then speaks for all."""
    return {
        **({} if combined.fits else {"fits": False, "verdict": "does_not_fit"}),
        "models": [model_json(combined, model) for model in combined.models],
        "fits_together": combined.fits and combined.fits_together,
        "fullest": [model.name for model in combined.fullest],
        "peak_devices": [
            {**asdict(budget), "needed_bytes": budget.needed_bytes, "short_bytes": budget.short_bytes}
            for budget in combined.budgets
        ],
    }


def model_json(combined: CombinedPlan, model: SizedModel) -> dict[str, object]:
    params = model.plan.params
    return {
        "name": model.name,
        "kind": model.kind,
        "default": model.entry is None,
        "model": model.settings.model,
        "aliases": model.settings.aliases,
        "place": model.place,
        "slots": params.slots if model.kind == "chat" else None,
        "context": params.context_tokens,
        "file_bytes": model.info.file_bytes,
        "total_bytes": model.plan.total_bytes,
        "stay": combined.stay(model),
    }
