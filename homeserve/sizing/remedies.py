"""The nearest changes that make a plan fit. Each has been planned and found to fit before it is offered."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass

from homeserve.config.settings import Settings
from homeserve.config.units import MIB
from homeserve.sizing.cache import BLOCK_BYTES, CELL_PADDING
from homeserve.sizing.planner import Planner
from homeserve.sizing.search import largest_context, last_that
from homeserve.values.errors import ConfigError
from homeserve.values.text import format_bytes

LEAST_CONTEXT_TOKENS = 512
_MODEST_CONTEXT_TOKENS = 4096
_HEADROOM_STEP_BYTES = 64 * MIB
_Q8_PRICE = "answers differ slightly, and long prompts are read more slowly"
# CUDA attends over an f16 copy, which it makes of the whole pool in every step.
_Q8_PRICE_ON_CUDA = "answers differ slightly, and every reply slows by a third or more as the pool fills"


@dataclass(frozen=True, slots=True)
class Advice:
    title: str
    changes: Mapping[str, object]
    """Keyed like "limits.slots". None removes the setting."""
    price: str

    @property
    def setting(self) -> str:
        return ", ".join(
            f"no {key}" if value is None else f"{key}: {value}" for key, value in self.changes.items()
        )

    def __str__(self) -> str:
        return f"{self.title} ({self.setting}): {self.price}."


def advise(planner: Planner, settings: Settings) -> tuple[Advice, ...]:
    """Each changes one thing, as little as it can. Only if none is enough are several combined."""
    options = _Options(planner, settings)
    return tuple(options.single()) or tuple(options.combined())


class _Options:
    def __init__(self, planner: Planner, settings: Settings) -> None:
        self._planner = planner
        self._settings = settings
        self._geometry = planner.plan(settings).geometry
        self._q8_price = _Q8_PRICE_ON_CUDA if planner.cuda and planner.cards else _Q8_PRICE
        self._can_quantize = (
            planner.shape.cache.supports("q8_0") and BLOCK_BYTES[self._geometry.kv_type] > BLOCK_BYTES["q8_0"]
        )

    def single(self) -> Iterator[Advice]:
        yield from self._less_context()
        yield from self._fewer_slots()
        yield from self._smaller_pool()
        if self._can_quantize and self._fits(change := {"memory.kv_type": "q8_0"}):
            yield Advice("A q8_0 cache", change, self._q8_price)
        yield from self.moves_to_ram()
        yield from self._fewer_reserves()

    def moves_to_ram(self) -> Iterator[Advice]:
        yield from self._experts_in_ram()
        yield from self._layers_in_ram()

    def combined(self) -> Iterator[Advice]:
        """Give up what is pinned and quantize; then lower the limits; as a last step, also move to RAM."""
        memory, now = self._settings.memory, self._geometry
        pinned = {
            "limits.pool": self._settings.limits.pool,
            "memory.spare_sequences": memory.spare_sequences,
            "memory.host_cache_bytes": memory.host_cache_bytes,
        }
        thrift: dict[str, object] = {key: None for key, value in pinned.items() if value}
        thrift |= {"memory.kv_type": "q8_0"} if self._can_quantize else {}
        settings = self._settings.changed(thrift)

        def together(slots: int, tokens: int, *moves: Advice) -> Advice:
            changes = {"limits.slots": slots, "limits.context": tokens, **thrift}
            prices = [f"{slots} at once, of up to {tokens:,} tokens", *[self._q8_price] * self._can_quantize]
            for move in moves:
                changes |= move.changes
                prices.append(move.price)
            return Advice("Several changes together", changes, "; ".join(prices))

        for slots in range(now.slots, 0, -1):
            tokens = largest_context(self._planner, settings, slots, now.context_tokens)
            if tokens and tokens >= min(LEAST_CONTEXT_TOKENS, now.context_tokens):
                yield together(slots, tokens)
                return
        tokens = min(now.context_tokens, _MODEST_CONTEXT_TOKENS)
        for slots in (now.slots, 1):
            modest = settings.changed({"limits.slots": slots, "limits.context": tokens})
            if move := next(_Options(self._planner, modest).moves_to_ram(), None):
                yield together(slots, tokens, move)
                return

    def _fits(self, changes: Mapping[str, object]) -> bool:
        try:
            return self._planner.plan(self._settings.changed(changes)).fits
        except ConfigError:  # a pool that has become too small for the sequences
            return False

    def _most(self, values: range, change: Callable[[int], Mapping[str, object]]) -> int | None:
        return last_that(values, lambda value: self._fits(change(value)))

    def _with_pool(self, key: str, value: int, full_pool_tokens: int) -> dict[str, object]:
        """A pool that the owner set does not follow the other limits down by itself."""
        pool = self._settings.limits.pool
        return {key: value} | ({"limits.pool": None} if pool and pool > full_pool_tokens else {})

    def _less_context(self) -> Iterator[Advice]:
        now = self._geometry

        def change(tokens: int) -> dict[str, object]:
            return self._with_pool("limits.context", tokens, now.slots * tokens)

        end = min(now.context_tokens, (self._planner.shape.trained_tokens or now.context_tokens) + 1)
        if tokens := self._most(range(LEAST_CONTEXT_TOKENS, end, CELL_PADDING), change):
            price = f"a conversation may hold {tokens:,} tokens, not {now.context_tokens:,}"
            yield Advice("Less context", change(tokens), price)

    def _fewer_slots(self) -> Iterator[Advice]:
        def change(slots: int) -> dict[str, object]:
            return self._with_pool("limits.slots", slots, slots * self._geometry.context_tokens)

        if slots := self._most(range(1, self._geometry.slots), change):
            yield Advice("Fewer slots", change(slots), f"beyond {slots} at once, requests wait their turn")

    def _smaller_pool(self) -> Iterator[Advice]:
        now = self._geometry
        pools = range(max(now.context_tokens, CELL_PADDING), now.pool_tokens, CELL_PADDING)
        if pool := self._most(pools, lambda tokens: {"limits.pool": tokens}):
            price = f"once all conversations together pass {pool:,} tokens, one pauses"
            yield Advice("A smaller pool", {"limits.pool": pool}, price)

    def _least_in_ram(self, values: range, key: str) -> int | None:
        """Moving more relieves the cards but burdens RAM, so the cards alone steer the search."""

        def cards_fit(value: int) -> bool:
            plan = self._planner.plan(self._settings.changed({key: value}))
            return not any(card.short_bytes for card in plan.budgets[:-1])

        value = last_that(values, cards_fit) if self._planner.cards else None
        return value if value is not None and self._fits({key: value}) else None

    def _experts_in_ram(self) -> Iterator[Advice]:
        shape, now = self._planner.shape, self._geometry.placement.ram_expert_layers
        if layers := self._least_in_ram(range(shape.layers, now, -1), "gpu.experts_in_ram"):
            moved = format_bytes(sum(shape.weights.expert_bytes[:layers]))
            price = f"{moved} of experts run on the CPU, so replies are slower"
            yield Advice("Experts in RAM", {"gpu.experts_in_ram": layers}, price)

    def _layers_in_ram(self) -> Iterator[Advice]:
        everything = len(self._planner.shape.weights.layer_bytes) + 1
        now = self._geometry.placement.gpu_layers
        if layers := self._least_in_ram(range(1, everything if now is None else now), "gpu.layers"):
            price = f"{everything - layers} of {everything} layers run on the CPU, many times more slowly"
            yield Advice("Layers in RAM", {"gpu.layers": layers}, price)

    def _fewer_reserves(self) -> Iterator[Advice]:
        memory = self._settings.memory
        change: dict[str, object] = {"memory.spare_sequences": None}
        if memory.spare_sequences and self._fits(change):
            yield Advice("Fewer spare sequences", change, "a paused request takes longer to resume")
        change = {"memory.host_cache_bytes": None}
        if memory.host_cache_bytes and self._fits(change):
            yield Advice("A smaller host cache", change, "more conversations must be read again")
        key = "memory.headroom_bytes"
        sizes = range(_HEADROOM_STEP_BYTES, memory.headroom_bytes, _HEADROOM_STEP_BYTES)
        if size := self._most(sizes, lambda size: {key: size}):
            price = f"only {format_bytes(size)} is kept for other programs and for surprises"
            yield Advice("Less headroom", {key: size}, price)
