"""Generate filler prose of any length from a seed. Texts from two seeds differ within a few words."""

import random
from collections.abc import Iterator
from dataclasses import dataclass


def _choices(text: str) -> list[str]:
    return [choice.strip() for choice in text.split("|")]


_WHEN = _choices("""Last night | This morning | On Thursday | After dinner | Before school | Most weekends
    | In early spring | During the storm | Every autumn | At noon | Two weeks ago | Once again | Yesterday
    | At breakfast | By late May | Over the holidays | Late on Sunday | Soon after the move | Apparently
    | For the third time | While we were out | As usual | Just before dark | Earlier today | Luckily
    | Without asking | After the rain | Despite the cold | Not long ago | Shortly after lunch""")
_WHO = _choices("""the landlord | our neighbour | my sister | the plumber | grandmother | a delivery driver
    | the youngest child | an old friend | the electrician | my father | the babysitter | one of the twins
    | the gardener | our lodger | a man from the council | the piano teacher | my cousin | the cleaner
    | somebody upstairs | the previous owner | our eldest | the surveyor | my partner""")
_DID = _choices("""checked | moved | asked about | paid for | photographed | forgot about | measured
    | replaced | cleaned | looked at | complained about | borrowed | found | labelled | put away | repaired
    | ordered | tripped over | offered to fix | could not find | wrote down the price of | brought back""")
_WHAT = _choices("""the boiler | a box of receipts | the garden gate | the spare keys | our camping stove
    | the kitchen radio | a blue bicycle | the smoke alarm | the winter tyres | a folding table | the freezer
    | the washing machine | two bags of flour | the school calendar | an extension lead | the water meter
    | the tomato plants | a broken lamp | the insurance papers | the attic ladder | a set of curtains
    | the recycling bins | the first aid kit | an old sewing machine | the doorbell""")
_WHERE = _choices("""in the hallway | behind the shed | near the back door | under the stairs | in the cellar
    | on the balcony | at the corner shop | next to the window | in the spare room | by the fence
    | in the garage | on the top shelf | across the street""")
_THEN = _choices("""and said that it could wait until next month | but nobody wrote down the date
    | because the weather was about to turn | although we had agreed to leave it alone
    | and left a short note on the fridge | so the whole afternoon was lost | which cost more than we expected
    | and promised to come back with better tools | before the guests arrived for the weekend
    | while the soup was still on the stove | and now the children want to know why
    | since the warranty ends in the summer | but the instructions were in another language
    | and it has been quiet ever since | even though the shops were already closed
    | so we should probably add it to the list | and then went home for a cup of tea""")


def _shuffled_cycle(choices: list[str], generator: random.Random) -> Iterator[str]:
    """Yield all choices in random order, again and again. That keeps tokens per character steady."""
    while True:
        yield from generator.sample(choices, len(choices))


def prose(seed: str, characters: int) -> str:
    """Generate about `characters` of text, in whole words. For one seed, a longer text extends a shorter."""
    characters, generator = max(characters, 4), random.Random(seed)
    cycles = [_shuffled_cycle(choices, generator) for choices in (_WHEN, _WHO, _DID, _WHAT, _WHERE, _THEN)]
    text = ""
    while len(text) < characters + 20:
        when, who, did, what, where, then = (next(cycle) for cycle in cycles)
        text += f"{when}, {who} {did} {what} {where}, {then}. "
    return text[: text.index(" ", characters - 3)]


@dataclass(frozen=True, slots=True)
class TokenEstimator:
    """Converts between lengths in characters and in tokens. `measure_speed` calibrates it to a model."""

    characters_per_token: float = 4.5
    template_tokens: int = 30
    """What the chat template adds around a single user message."""

    def text(self, seed: str, tokens: int) -> str:
        return prose(seed, round(tokens * self.characters_per_token))

    def tokens(self, text: str) -> int:
        return round(len(text) / self.characters_per_token)
