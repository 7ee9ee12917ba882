"""Count the KV cache cells that sequences occupy, since llama.cpp does not report that."""

from collections.abc import Iterable


class Ledger:
    """How long each sequence is, and how many leading cells each pair has in common.

    Sharing only ever covers a prefix, so the sequences form a tree, and a set of them occupies the sum of
    what each adds beyond its closest relative among those before it.

    The last `private_tokens` of a shared prefix count for each sequence, as its own sliding window.
    """

    def __init__(self, sequences: int, private_tokens: int = 0) -> None:
        self._private_tokens = private_tokens
        self.lengths = [0] * sequences
        self._common: list[dict[int, int]] = [{} for _ in range(sequences)]

    def length(self, sequence: int) -> int:
        return self.lengths[sequence]

    def shareable(self, tokens: int) -> int:
        return max(tokens - self._private_tokens, 0)

    def extend(self, sequence: int, tokens: int) -> None:
        self.lengths[sequence] += tokens

    def trim(self, sequence: int, tokens: int) -> None:
        self.lengths[sequence] = tokens
        for other, common in list(self._common[sequence].items()):
            if tokens:
                self._link(sequence, other, min(common, self.shareable(tokens)))
            else:
                del self._common[sequence][other], self._common[other][sequence]

    def share(self, source: int, sequence: int, tokens: int) -> None:
        self.lengths[sequence] = tokens
        for other, common in [*self._common[source].items(), (source, tokens)]:
            self._link(sequence, other, min(common, self.shareable(tokens)))

    def shared(self, sequence: int, others: Iterable[int]) -> int:
        """How many of this sequence's cells one of `others` holds too."""
        common = self._common[sequence]
        return max([common[other] for other in others if other in common], default=0) if common else 0

    def cells(self, sequences: Iterable[int]) -> int:
        total, counted = 0, list[int]()
        for sequence in sequences:
            total += self.lengths[sequence] - self.shared(sequence, counted)
            counted.append(sequence)
        return total

    def _link(self, one: int, other: int, common: int) -> None:
        self._common[one][other] = self._common[other][one] = common
