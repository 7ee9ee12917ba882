"""Every model together, as `estimate --json` and `models --json` print it. Field names are public."""

from dataclasses import asdict

from homeserve.sizing.house import House, SizedModel


def house_json(house: House) -> dict[str, object]:
    """To be laid over the default model's estimate, whose verdict then speaks for all."""
    return {
        **({} if house.fits else {"fits": False, "verdict": "does_not_fit"}),
        "models": [model_json(house, model) for model in house.models],
        "fits_together": house.fits and house.fits_together,
        "fullest": [model.name for model in house.fullest],
        "peak_devices": [
            {**asdict(budget), "needed_bytes": budget.needed_bytes, "short_bytes": budget.short_bytes}
            for budget in house.budgets
        ],
    }


def model_json(house: House, model: SizedModel) -> dict[str, object]:
    geometry = model.plan.geometry
    return {
        "name": model.name,
        "kind": model.kind,
        "default": model.entry is None,
        "model": model.settings.model,
        "aliases": model.settings.aliases,
        "place": model.place,
        "slots": geometry.slots if model.kind == "chat" else None,
        "context": geometry.context_tokens,
        "file_bytes": model.info.file_bytes,
        "total_bytes": model.plan.total_bytes,
        "stay": house.stay(model),
    }
