"""Size llama.cpp's expert cache, which keeps on the card a copy of the most used experts that are in RAM.

The cache is made of banks. A bank serves the layers of one device whose experts have the same types and
sizes, and each of its slots holds one expert. An expert that is not cached is sent to the card when a token
needs it.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

from homeserve.config.units import GIB, MIB
from homeserve.sizing.allocation import layer_devices
from homeserve.sizing.cache import round_up
from homeserve.sizing.shape import Shape
from homeserve.values.engine import Device, Placement

_USEFUL_TOKENS = 3
"""The cache must hold the experts of this many tokens. With a smaller one, the CPU alone is faster."""
_STEP_BYTES = 256 * MIB
_INDEX_BYTES_PER_EXPERT, _INDEX_ALIGNMENT_BYTES = 4, 32
_LARGEST_VULKAN_TENSOR_BYTES = 4 * GIB - MIB


@dataclass(frozen=True, slots=True)
class _Bank:
    card: int
    """An index into the cards."""
    layers: int
    tensor_bytes: tuple[int, ...]
    """The size of each matrix of one expert."""
    share: float
    """Its fraction of the whole cache."""

    def cache_bytes_for(self, slots: int) -> int:
        """The size of the whole cache that gives this bank so many slots. llama.cpp adds an unused one."""
        return ceil((slots + 1) * sum(self.tensor_bytes) / self.share) + 1


class ExpertCache:
    """Works out the expert cache's allocations, for one model in one placement."""

    def __init__(self, shape: Shape, placement: Placement, cards: Sequence[Device]) -> None:
        self._shape, self._cards = shape, cards
        places = layer_devices(len(shape.weights.layer_bytes), placement, cards)
        in_ram = zip(places, shape.expert_tensors[: placement.ram_expert_layers], strict=False)
        groups = Counter((place - 1, tensors) for place, tensors in in_ram if place and tensors)
        card_bytes = Counter[int]()
        for (card, tensors), layers in groups.items():
            card_bytes[card] += layers * sum(size for _, size in tensors)
        has_split = any(placement.split[: len(cards)])
        split = {card: placement.split[card] if has_split else 1 for card in card_bytes}
        self._banks = []
        for (card, tensors), layers in groups.items():
            sizes = tuple(size for _, size in tensors)
            share = split[card] / sum(split.values()) * layers * sum(sizes) / card_bytes[card]
            self._banks.append(_Bank(card, layers, sizes, share))

    @property
    def least_bytes(self) -> int | None:
        """The smallest cache that llama.cpp accepts. None if no card has a layer whose experts are in RAM."""
        return min((bank.cache_bytes_for(self._shape.experts_used) for bank in self._banks), default=None)

    def allocated_bytes(self, size_bytes: int) -> list[int]:
        """What a cache of this size allocates: first in RAM, for each layer's index, then on each card."""
        index_bytes = round_up(_INDEX_BYTES_PER_EXPERT * self._shape.experts, _INDEX_ALIGNMENT_BYTES)
        in_ram, on_cards = 0, [0] * len(self._cards)
        for bank in self._banks:
            slot_bytes = sum(bank.tensor_bytes)
            slots = min(int(size_bytes * bank.share) // slot_bytes - 1, bank.layers * self._shape.experts)
            if slots >= self._shape.experts_used:
                in_ram += bank.layers * index_bytes
                on_cards[bank.card] += (slots + 1) * slot_bytes
        return [in_ram, *on_cards]

    def choose_bytes(self, left_bytes: Sequence[int | None], *, cuda: bool) -> int:
        """Choose the size for `auto`: nearly all that the cards have left, or 0 if that would not pay.

        It leaves at least 256 MiB, so that a small change in what other programs use does not make a running
        model too large. A lent device would fetch its experts over the network, and an integrated GPU would
        hold a second copy in the same RAM, so neither gets a cache.
        """
        cards = [self._cards[bank.card] for bank in self._banks]
        if not cards or any(card.lender or card.unified for card in cards):
            return 0
        shares = [sum(each.share for each in self._banks if each.card == bank.card) for bank in self._banks]
        most = min(
            ((left_bytes[bank.card] or 0) - _STEP_BYTES) / share
            for bank, share in zip(self._banks, shares, strict=True)
        )
        if not cuda:
            limit = _LARGEST_VULKAN_TENSOR_BYTES
            most = min(most, *(b.cache_bytes_for(limit // max(b.tensor_bytes) - 1) for b in self._banks))
        experts = self._shape.experts
        size_bytes = min(int(most) // _STEP_BYTES * _STEP_BYTES, self._bytes_for(experts))
        useful_bytes = self._bytes_for(min(_USEFUL_TOKENS * self._shape.experts_used, experts))
        return size_bytes if size_bytes >= useful_bytes else 0

    def _bytes_for(self, experts_per_layer: int) -> int:
        return max(bank.cache_bytes_for(bank.layers * experts_per_layer) for bank in self._banks)
