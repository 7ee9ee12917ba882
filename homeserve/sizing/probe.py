"""Learn the cache of an architecture that is not covered, from a few dry runs in one child."""

from collections.abc import Sequence
from dataclasses import replace

from homeserve.sizing.cache import CacheLayout, CacheTensor, Kind
from homeserve.values.engine import Allocation, EngineParams

_SMALL, _LARGE = 256, 65_536  # pools that every window fills, and that nine windows do not
_EXTRA_SEQUENCES = 8
_F16_BYTES, _F32_BYTES = 2, 4

PROBES = tuple(
    EngineParams(slots=1, context_tokens=pool, pool_tokens=pool, sequences=sequences)
    for sequences, pool in (
        (1, _SMALL),
        (1, 2 * _SMALL),
        (1 + _EXTRA_SEQUENCES, _SMALL),
        (1, _LARGE),
        (1, 2 * _LARGE),
        (1 + _EXTRA_SEQUENCES, 2 * _LARGE),
    )
)


def fit_layout(guess: CacheLayout, runs: Sequence[Sequence[Allocation]]) -> CacheLayout:
    """Each pair of probes differs in one thing. What they show is spread evenly over the layers."""
    small, twice_small, small_crowd, large, twice_large, large_crowd = (
        sum(device.cache_bytes for device in run) for run in runs
    )
    full_cell_bytes = (twice_large - large) / _LARGE
    window_cell_bytes = max(0, (twice_small - small) / _SMALL - full_cell_bytes)
    state_bytes = (small_crowd - small) / _EXTRA_SEQUENCES
    window_bytes = (large_crowd - twice_large) / _EXTRA_SEQUENCES - state_bytes
    totals: dict[Kind, int] = {
        "full": round(full_cell_bytes / _F16_BYTES),
        "window": round(window_cell_bytes / _F16_BYTES),
        "state": round(state_bytes / _F32_BYTES),
    }
    layers = len(guess.layers)
    return replace(
        guess,
        layers=tuple(
            tuple(CacheTensor(kind, (total + index) // layers) for kind, total in totals.items())
            for index in range(layers)
        ),
        window_tokens=round(window_bytes / window_cell_bytes) if window_cell_bytes else 0,
        traits=(),
    )
