"""Keep the items of recent replies in RAM, so that a later request can refer to them by id.

Vercel's AI SDK sends an `item_reference` in place of each earlier reply. Only replies are kept, never
requests, and each only for its owner.
"""

from collections import Counter, OrderedDict
from collections.abc import Iterable

from homeserve.api.dialect import encode
from homeserve.api.routing import Json
from homeserve.values.jobs import Owner

MOST_SENDER_BYTES = 2 * 1024**2
MOST_BYTES = 16 * 1024**2
_ENTRY_BYTES = 256  # what Python spends on an item besides its text


class ItemStore:
    def __init__(self) -> None:
        self._items: dict[str, OrderedDict[tuple[str, str], str]] = {}
        """For each sender, the items as JSON by their owner and id, least recently used first."""
        self._sender_bytes: Counter[str] = Counter()

    def items_of(self, owner: Owner) -> dict[str, str]:
        """An owner's items as JSON, by id."""
        kept = self._items.get(owner.sender, OrderedDict())
        return {item_id: text for (owner_id, item_id), text in kept.items() if owner_id == owner.id}

    def keep(self, owner: Owner, items: Iterable[Json]) -> None:
        """Add or renew items. To make room, the sender that holds the most loses its oldest."""
        for item in items:
            kept, key = self._items.setdefault(owner.sender, OrderedDict()), (owner.id, item["id"])
            if key not in kept:
                kept[key] = encode(item)
                self._sender_bytes[owner.sender] += len(kept[key]) + _ENTRY_BYTES
            kept.move_to_end(key)
        while self._sender_bytes[owner.sender] > MOST_SENDER_BYTES:
            self._drop_oldest(owner.sender)
        while self._sender_bytes.total() > MOST_BYTES:
            self._drop_oldest(self._sender_bytes.most_common(1)[0][0])

    def _drop_oldest(self, sender: str) -> None:
        _, text = self._items[sender].popitem(last=False)
        self._sender_bytes[sender] -= len(text) + _ENTRY_BYTES
        if not self._items[sender]:
            del self._items[sender], self._sender_bytes[sender]
