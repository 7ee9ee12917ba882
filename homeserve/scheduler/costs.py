"""Predict how long a step takes on this machine, with a linear model that learns from every step."""

import math
from typing import NamedTuple

import numpy as np

_NOISE = 0.15  # standard deviation of a measured step time, as a share of it
_SPEED_STEPS = 32  # steps over which the machine's overall speed is averaged; other programs change it
_FORGETTING = 0.001
_MOST_SLOWDOWN = 1.3  # cap on measured / predicted time, or one stall would rule a step size out for good
_SIZES = np.array([*range(1, 16), *(2 ** (half / 2) for half in range(8, 25))])
# Scale factors for cells and bytes. They affect how fast the model converges, not what it converges to.
_CELLS, _BYTES = 4096, 2**31


class StepShape(NamedTuple):
    """The features of a step that its duration is predicted from. A row is one token of the batch."""

    rows: int
    outputs: int = 0
    """Rows that need logits."""
    depth: float = 0
    """The rows' mean position in their sequences."""
    cells: int = 0
    """KV cache cells held by the step's sequences."""
    idle_cells: int = 0
    """Cells held by all other sequences. Some backends read those too."""
    passes: int = 1
    """Forward passes over the weights."""
    moved_bytes: int = 0
    """Bytes copied to or from host RAM before the step."""


class StepCosts:
    """A Kalman filter that estimates a coefficient ("price") for each feature of a `StepShape`.

    Each batch size has its own prices, since time is not linear in rows: on a CPU 4 rows can cost less than
    3, and with experts in RAM 512 cost hardly more than 64. Prices of nearby sizes are correlated, so a
    measurement also improves the predictions for sizes not yet tried.
    """

    def __init__(self, pass_s: float, row_s: float) -> None:
        """Start from the measured time of a one-row step, and the time that each further row adds."""
        self._pass_s, self._row_s, self._steps = pass_s, row_s, 0
        octaves = np.abs(np.subtract.outer(np.log2(_SIZES), np.log2(_SIZES)))
        alike = 0.4 + 0.5 * np.exp(-octaves / 2) + 0.1 * np.eye(len(_SIZES))
        # Four prices per size (rows, depth, cells, idle cells), then three shared (passes, outputs, bytes).
        self._prices = np.array([1.0, 0, 0, 0] * len(_SIZES) + [1, 0, 1])
        self._prior = np.diag(np.square([0, 0, 0, 0] * len(_SIZES) + [0.5, 0.3, 1]))
        self._prior[:-3, :-3] = np.kron(alike, np.diag(np.square([0.7, 1, 0.7, 0.3])))
        self._covariance = self._prior.copy()
        self._price_list: list[float] = self._prices.tolist()  # numpy is slow for a handful of numbers

    def predict(self, shape: StepShape) -> float:
        prices, (indexes, amounts) = self._price_list, self._terms(shape)
        step_s = sum([prices[index] * amount for index, amount in zip(indexes, amounts, strict=True)])
        return max(step_s, self._pass_s / 16)

    def uncertainty(self, shape: StepShape) -> float:
        """The standard deviation of `predict`, as a share of it. It is large for shapes not yet tried."""
        indexes, amounts = self._terms(shape)
        variance = amounts @ self._covariance[indexes][:, indexes] @ amounts
        return math.sqrt(max(variance, 0)) / self.predict(shape)

    def observe(self, shape: StepShape, duration_s: float) -> None:
        """Learn from a measured step: correct the machine's overall speed, then this shape's prices."""
        prices, covariance, expected_s = self._prices, self._covariance, self.predict(shape)
        duration_s = min(max(duration_s, 1e-6), _MOST_SLOWDOWN * expected_s)
        self._steps = min(self._steps + 1, _SPEED_STEPS)
        slowing = (duration_s / expected_s) ** (1 / self._steps)
        self._pass_s, self._row_s, expected_s = (
            each * slowing for each in (self._pass_s, self._row_s, expected_s)
        )
        indexes, amounts = self._terms(shape)
        covariance += _FORGETTING * (self._prior - covariance)
        leverage = amounts @ covariance[indexes]
        gain = leverage / (leverage[indexes] @ amounts + (_NOISE * max(duration_s, expected_s)) ** 2)
        prices += gain * (duration_s - prices[indexes] @ amounts)
        covariance -= np.outer(gain, leverage)
        self._price_list = prices.tolist()

    def _terms(self, shape: StepShape) -> tuple[list[int], list[float]]:
        """Return the indexes of the prices that apply to a shape, and each one's weight in seconds."""
        rows, outputs, depth, cells, idle_cells, passes, moved_bytes = shape
        own = 4 * (rows - 1 if rows < 16 else min(int(2 * math.log2(rows)) + 7, len(_SIZES) - 1))
        plain_s = self._pass_s + rows * self._row_s
        cell_s = plain_s / _CELLS
        sized = [plain_s, cell_s * depth, cell_s * cells, cell_s * idle_cells]
        shared = [(passes - 1) * self._pass_s, outputs * self._row_s, moved_bytes / _BYTES]
        return [own, own + 1, own + 2, own + 3, -3, -2, -1], sized + shared
