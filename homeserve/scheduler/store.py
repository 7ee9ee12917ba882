"""Cached conversations, and the bounded store in host RAM that keeps them after their eviction.

The runner holds the saved bytes. This module only decides what is kept.
"""

import itertools
from collections.abc import Collection
from dataclasses import dataclass

from homeserve.scheduler.conversation import Conversation
from homeserve.scheduler.plan import Forget, MemoryTraits, Operation, Restore, Save

_VOICE_BONUS_S = 600.0  # voice prompts count as this much newer: rarely used, but needed at once
_MAX_ENTRIES = 256  # every admission compares its prompt with each of them


@dataclass(eq=False, slots=True)
class Saved:
    key: int
    conversation: Conversation
    checkpoint: bool
    """Only the state that cannot be rewound is saved. It needs a sequence that starts with its tokens."""
    size_bytes: int

    @property
    def length(self) -> int:
        return len(self.conversation.tokens)

    @property
    def worth(self) -> tuple[bool, bool, float]:
        one_command = self.checkpoint and self.length >= self.conversation.stem_tokens
        return self.conversation.worth(0.0 if one_command else _VOICE_BONUS_S)


class HostStore:
    def __init__(self, limit_bytes: int, traits: MemoryTraits, operations: list[Operation]) -> None:
        self.entries: list[Saved] = []
        self.used_bytes = self.moved_bytes = 0
        self._limit_bytes = limit_bytes
        self._traits = traits
        self._operations = operations
        self._keys = itertools.count()

    def could_hold(self, *lengths: int) -> bool:
        return sum(map(self._traits.sequence_bytes, lengths)) <= self._limit_bytes

    def has_room_for_checkpoint(self, tokens: int) -> bool:
        return self._traits.checkpoint_bytes(tokens) <= self._limit_bytes

    def save(
        self, sequence: int, conversation: Conversation, *, checkpoint: bool, keep: Collection[Saved] = ()
    ) -> None:
        """Save a sequence, evicting only entries that rank below it. Do nothing if it still cannot fit."""
        weigh = self._traits.checkpoint_bytes if checkpoint else self._traits.sequence_bytes
        size_bytes = weigh(len(conversation.tokens))
        entry = Saved(next(self._keys), conversation, checkpoint, size_bytes)
        victims = [other for other in self.entries if other.worth <= entry.worth and other not in keep]
        if self.used_bytes - sum(victim.size_bytes for victim in victims) + size_bytes > self._limit_bytes:
            return
        for victim in sorted(victims, key=lambda victim: victim.worth):
            if self.used_bytes + size_bytes <= self._limit_bytes and len(self.entries) < _MAX_ENTRIES:
                break
            self.forget(victim)
        self.entries.append(entry)
        self.used_bytes += size_bytes
        self.moved_bytes += size_bytes
        self._operations.append(Save(sequence, entry.key, checkpoint))

    def restore(self, sequence: int, entry: Saved) -> None:
        self.moved_bytes += entry.size_bytes
        self._operations.append(Restore(sequence, entry.key, entry.checkpoint))

    def copy_of(self, conversation: Conversation) -> Saved | None:
        return next((entry for entry in self.entries if entry.conversation is conversation), None)

    def take_over(self, entries: list[Saved]) -> None:
        """Adopt the entries that the previous worker saved before it went to sleep."""
        self.entries = entries
        self.used_bytes = sum(entry.size_bytes for entry in entries)
        self._keys = itertools.count(max((entry.key for entry in entries), default=0) + 1)

    def forget(self, entry: Saved) -> None:
        self.entries.remove(entry)
        self.used_bytes -= entry.size_bytes
        self._operations.append(Forget(entry.key))
