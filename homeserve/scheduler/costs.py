"""What a step costs on this box: one linear model of the step's shape, learned from every step."""

import math
from typing import NamedTuple

import numpy as np

_NOISE = 0.15  # of one step's time
_SPEED_STEPS = 32  # over which the whole box's speed is followed: other programs come and go
_FORGETTING = 0.001
_WORST_SURPRISE = 1.3  # one stall of the machine must not rule a shape out, or it is never tried again
_SIZES = np.array([*range(1, 16), *(2 ** (half / 2) for half in range(8, 25))])
# The units of cells and bytes. They set only how fast the first steps teach, not what is learned.
_CELLS, _BYTES = 4096, 2**31


class StepShape(NamedTuple):
    rows: int
    outputs: int = 0
    """Rows that need logits."""
    depth: float = 0
    """The rows' mean position."""
    cells: int = 0
    """Held by the step's sequences together."""
    idle_cells: int = 0
    """Held by all the others. Some backends read them too."""
    passes: int = 1
    """Over the weights."""
    moved_bytes: int = 0
    """Saved or restored first."""


class StepCosts:
    """A Kalman filter over the prices of a shape's terms.

    Each size of step has prices of its own, since no law would guess them: on a CPU 4 rows can cost less than
    3, and 64 less than 48; with experts in RAM, 512 cost hardly more than 64. Sizes are presumed alike, the
    nearer the more so, which carries what was seen over to shapes not yet tried.
    """

    def __init__(self, pass_s: float, row_s: float) -> None:
        """From a step of one row, and what each row added to a larger one."""
        self._pass_s, self._row_s, self._steps = pass_s, row_s, 0
        octaves = np.abs(np.subtract.outer(np.log2(_SIZES), np.log2(_SIZES)))
        alike = 0.4 + 0.5 * np.exp(-octaves / 2) + 0.1 * np.eye(len(_SIZES))
        # For each size: its rows, their own cells, the step's cells, idle cells. Then passes, outputs, bytes.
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
        """A surprise counts first for the box as a whole, and what is left of it for this shape."""
        prices, covariance, expected_s = self._prices, self._covariance, self.predict(shape)
        duration_s = min(max(duration_s, 1e-6), _WORST_SURPRISE * expected_s)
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
        """The prices that this shape pays, and how many seconds of each at a price of 1."""
        rows, outputs, depth, cells, idle_cells, passes, moved_bytes = shape
        own = 4 * (rows - 1 if rows < 16 else min(int(2 * math.log2(rows)) + 7, len(_SIZES) - 1))
        plain_s = self._pass_s + rows * self._row_s
        cell_s = plain_s / _CELLS
        sized = [plain_s, cell_s * depth, cell_s * cells, cell_s * idle_cells]
        shared = [(passes - 1) * self._pass_s, outputs * self._row_s, moved_bytes / _BYTES]
        return [own, own + 1, own + 2, own + 3, -3, -2, -1], sized + shared
