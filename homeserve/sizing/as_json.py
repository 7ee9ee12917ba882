"""An estimate as `homeserve estimate --json` prints it. Field names are public: add, never rename."""

from dataclasses import asdict

from homeserve.sizing.budget import Budget
from homeserve.sizing.estimate import Estimate
from homeserve.sizing.search import grid
from homeserve.sizing.textbook import cache_sum, typical_case


def as_json(estimate: Estimate) -> dict[str, object]:
    shape, plan, params = estimate.planner.shape, estimate.plan, estimate.params
    textbook, typical = cache_sum(shape, params), typical_case(shape, params)
    return {
        "version": 1,
        "model": shape.name,
        "architecture": shape.architecture,
        "trained_tokens": shape.trained_tokens,
        "fits": estimate.fits,
        "verdict": estimate.verdict,
        "weights_bytes": plan.weights_bytes,
        "cache_bytes": plan.cache_bytes,
        "expert_cache_bytes": plan.expert_cache_bytes,
        "compute_bytes": plan.compute_bytes,
        "runtime_bytes": sum(budget.runtime_bytes for budget in plan.budgets),
        "pictures_bytes": sum(budget.pictures_bytes for budget in plan.budgets),
        "total_bytes": plan.total_bytes,
        "host_cache_bytes": params.host_cache_bytes,
        "checkpoint_bytes": shape.cache.checkpoint_bytes(params.context_tokens, params.kv_type),
        "cache_source": shape.cache_source,
        "dry_run": bool(estimate.planner.loads),
        "engine": asdict(params),
        "formula": {**asdict(textbook), "size_bytes": textbook.size_bytes},
        "worst_case_tokens": params.slots * params.context_tokens,
        "typical_case": {**asdict(typical), "tokens": typical.tokens},
        "devices": [_device(budget) for budget in plan.budgets],
        "grid": [
            {
                "slots": row.slots,
                "largest_context_tokens": row.largest_context_tokens,
                "contexts": [
                    {
                        "context_tokens": cell.params.context_tokens,
                        "total_bytes": cell.total_bytes,
                        "fits": cell.fits,
                    }
                    for cell in row.plans
                ],
            }
            for row in grid(estimate.planner, estimate.settings)
        ],
        "advice": [asdict(advice) for advice in estimate.advice],
        "notes": estimate.notes,
    }


def _device(budget: Budget) -> dict[str, object]:
    return {**asdict(budget), "needed_bytes": budget.needed_bytes, "short_bytes": budget.short_bytes}
