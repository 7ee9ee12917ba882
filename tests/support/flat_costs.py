"""Costs by which every step takes the same time, so that the scheduler takes every draft."""

from dataclasses import dataclass


@dataclass
class FlatCosts:
    step_s: float

    def predict(self, shape):
        return self.step_s

    def observe(self, shape, duration_s):
        pass

    def uncertainty(self, shape):
        return 0.0
