"""The models to measure on: well-known shapes with random weights, cut to the layers that fit."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from homeserve.config.units import GIB
from homeserve.values.text import counted
from tests.support.shaped import SHAPES, tensor_bytes, tensors

Kind = Literal["dense", "hybrid", "window", "experts", "small"]

_BESIDE_MODEL_BYTES = 3 * GIB // 2  # the driver's context, compute buffers and the default headroom
_WEIGHTS_SHARE = 0.6  # the rest is for the cache


class _Recipe(NamedTuple):
    shape: str
    layers: range
    """In whole repeats of its pattern of layers. More than the last would cost time and show nothing new."""
    tiny_shape: str


_RECIPES: dict[Kind, _Recipe] = {
    "dense": _Recipe("llama-3.1-8b", range(2, 33), "tiny-dense"),
    "hybrid": _Recipe("qwen3.5-9b", range(4, 9, 4), "tiny-hybrid"),
    "window": _Recipe("gemma-3-12b", range(6, 13, 6), "tiny-window"),
    "experts": _Recipe("qwen3-30b-a3b", range(1, 7), "tiny-experts"),
    "small": _Recipe("llama-3.2-1b", range(2, 17), "tiny-dense"),
}


@dataclass(frozen=True, slots=True)
class Model:
    shape: str
    layers: int

    @property
    def vocabulary_size(self) -> int:
        return int(SHAPES[self.shape]["vocab_size"])

    @property
    def size_bytes(self) -> int:
        facts = SHAPES[self.shape] | {"block_count": self.layers}
        return sum(tensor_bytes(*tensor) for tensor in tensors(facts["architecture"], facts).items())

    def __str__(self) -> str:
        whole = self.layers == SHAPES[self.shape]["block_count"]
        return self.shape if whole else f"{self.shape} ({counted(self.layers, 'layer')})"


def choose_model(kind: Kind, free_bytes: int) -> Model:
    """The tiny shape of this kind, if not even a few layers of the real one fit."""
    recipe = _RECIPES[kind]
    room_bytes = (free_bytes - _BESIDE_MODEL_BYTES) * _WEIGHTS_SHARE
    models = (Model(recipe.shape, layers) for layers in reversed(recipe.layers))
    tiny = Model(recipe.tiny_shape, SHAPES[recipe.tiny_shape]["block_count"])
    return next((model for model in models if model.size_bytes <= room_bytes), tiny)
