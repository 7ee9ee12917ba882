"""The queue of texts for an embedder. It is deep, since apps send all the chunks of a file at once."""

from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from homeserve.kinds.embedding.protocol import Input, Output
from homeserve.kinds.request import OpenRequest
from homeserve.values.errors import RETRY_AFTER_S, RequestError
from homeserve.values.jobs import RequestClass
from homeserve.values.text import format_bytes

QUEUE_BYTES = 128 * 1024**2
"""The limit for queued texts and their vectors together. One sender may use half."""
_OVERHEAD_BYTES_PER_INPUT = 256
_LEAST_CHARACTERS_PER_INPUT = 16  # even an empty text has its BOS and EOS tokens


@dataclass(eq=False, slots=True)
class EmbeddingTask:
    """One request's inputs, and their outputs as they come."""

    open_request: OpenRequest
    inputs: list[Input]
    outputs: dict[int, Output] = field(default_factory=dict)
    taken: int = 0
    """How many of the inputs have left the queue."""


class Item(NamedTuple):
    task: EmbeddingTask
    position: int

    @property
    def input(self) -> Input:
        return self.task.inputs[self.position]

    @property
    def characters(self) -> int:
        return max(len(self.input.text) + len(self.input.query), _LEAST_CHARACTERS_PER_INPUT)


class EmbeddingQueue:
    """A round-robin queue. It takes one input in turn from each pair of owner and request class.

    So a search overtakes a file that is being indexed, even the same owner's, and nobody is starved.
    """

    def __init__(self, vector_bytes: int) -> None:
        self._vector_bytes = vector_bytes
        self._sizes: dict[EmbeddingTask, int] = {}
        self._lines: dict[tuple[str, RequestClass], deque[EmbeddingTask]] = {}
        self._bytes_by_sender: Counter[str] = Counter()
        self.open_by_line: Counter[tuple[str, RequestClass]] = Counter()

    def __len__(self) -> int:
        return len(self._sizes)

    def __contains__(self, task: EmbeddingTask) -> bool:
        return task in self._sizes

    def __iter__(self) -> Iterator[EmbeddingTask]:
        return iter(list(self._sizes))

    def add(self, task: EmbeddingTask) -> None:
        """Queue a task, which takes up room until `remove`. Raises RequestError if it does not fit."""
        sender, share_bytes = task.open_request.owner.sender, QUEUE_BYTES // 2
        size_bytes = sum(len(given.text) for given in task.inputs) + len(task.inputs[0].query)
        size_bytes += len(task.inputs) * (self._vector_bytes + _OVERHEAD_BYTES_PER_INPUT)
        if size_bytes > share_bytes:
            raise RequestError(
                f"These {len(task.inputs):,} texts and their vectors take {format_bytes(size_bytes)}; the "
                f"limit is {format_bytes(share_bytes)}. Send them in smaller batches.",
                413,
                "body_too_large",
            )
        held = self._bytes_by_sender
        if held[sender] + size_bytes > share_bytes or held.total() + size_bytes > QUEUE_BYTES:
            message = (
                f"The queue is full: {format_bytes(held.total())} of texts are waiting. Try again shortly."
            )
            raise RequestError(message, 429, "queue_full", retry_after_s=RETRY_AFTER_S)
        self._sizes[task] = size_bytes
        held[sender] += size_bytes
        self.open_by_line[_line_of(task)] += 1
        self._lines.setdefault(_line_of(task), deque()).append(task)

    def remove(self, task: EmbeddingTask) -> None:
        line = _line_of(task)
        self._bytes_by_sender -= Counter({task.open_request.owner.sender: self._sizes.pop(task)})
        self.open_by_line -= Counter([line])
        if task.taken < len(task.inputs):
            self._lines[line].remove(task)
            if not self._lines[line]:
                del self._lines[line]

    def take(self, characters: int) -> list[Item]:
        """Take the next inputs, until they add up to this many characters."""
        items: list[Item] = []
        while self._lines and characters > 0:
            line = next(iter(self._lines))
            tasks = self._lines.pop(line)
            items.append(item := Item(tasks[0], tasks[0].taken))
            characters -= item.characters
            item.task.taken += 1
            if item.task.taken == len(item.task.inputs):
                tasks.popleft()
            if tasks:
                self._lines[line] = tasks
        return items


def _line_of(task: EmbeddingTask) -> tuple[str, RequestClass]:
    return task.open_request.owner.id, task.open_request.request_class
