"""The one definition of a percentile, so that the dashboard and a replay agree on the same requests."""

import statistics
from collections.abc import Sequence


def percentiles(values: Sequence[float], *percents: int) -> list[float]:
    """By linear interpolation, as vLLM's benchmark and numpy take them. There must be at least one value."""
    if len(values) == 1:
        return [values[0]] * len(percents)
    cuts = statistics.quantiles(values, n=100, method="inclusive")
    return [cuts[percent - 1] for percent in percents]
