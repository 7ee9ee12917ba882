"""Tokenize text for a BERT as its publisher's tokenizer does.

llama.cpp agrees with that tokenizer only on plain ASCII. It keeps just the first letter of a Korean syllable,
drops the vowel signs of Indian scripts, and spells out words that are too long to have been trained on. No
change to the text avoids all that, so such words are split into the vocabulary's pieces here.
"""

import functools
import re
import string
import unicodedata

from homeserve.llama.native.vocabulary import LlamaVocab

_LONGEST_WORD_CHARACTERS = 100
_WORD_START = "\u2581"  # llama.cpp marks the pieces that start a word
_UNKNOWN_LETTER = "\U00013000"  # a hieroglyph, which no vocabulary has
# A stretch between blanks that is too long, or has anything but printable ASCII.
_HARD_STRETCH = re.compile(
    rf"((?<![^ \t\n\r])(?:[!-~]*+[^!-~ \t\n\r]|[!-~]{{{_LONGEST_WORD_CHARACTERS + 1}}})[^ \t\n\r]*)"
)
_IDEOGRAPH = re.compile(
    "[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff"
    "\U00020000-\U0002a6df\U0002a700-\U0002b81f\U0002b920-\U0002ceaf\U0002f800-\U0002fa1f]"
)


class WordPieces:
    def __init__(self, vocab: LlamaVocab) -> None:
        self._vocab = vocab
        self._ids = {vocab.spelling(token): token for token in range(vocab.size)}
        self._longest_piece = max(map(len, self._ids))
        self._unknown = vocab.tokenize(_UNKNOWN_LETTER)
        self._lower_case = vocab.tokenize("A") == vocab.tokenize("a")
        self._strips_accents = vocab.tokenize("é") == vocab.tokenize("e")

    def tokenize(self, text: str) -> list[int]:
        tokens: list[int] = []
        for index, part in enumerate(_HARD_STRETCH.split(text)):
            if index % 2:
                table = {ord(c): _normalized(c, self._lower_case, self._strips_accents) for c in set(part)}
                tokens += (token for word in part.translate(table).split() for token in self._pieces(word))
            elif part.strip():
                tokens += self._vocab.tokenize(part)
        return tokens

    def _pieces(self, word: str) -> list[int]:
        """Take the longest piece that fits, again and again. If none does, the whole word is unknown."""
        if len(word) > _LONGEST_WORD_CHARACTERS:
            return self._unknown
        pieces, rest = [], _WORD_START + word
        while rest:
            lengths = range(min(len(rest), self._longest_piece), 0, -1)
            if not (length := next((n for n in lengths if rest[:n] in self._ids), 0)):
                return self._unknown
            pieces.append(self._ids[rest[:length]])
            rest = rest[length:]
        return pieces


@functools.lru_cache(maxsize=2**14)
def _normalized(character: str, lower_case: bool, strips_accents: bool) -> str:
    """What BERT makes of one character, with blanks around any that is a word by itself."""
    if character == "\ufffd" or unicodedata.category(character) in ("Cc", "Cf", "Co"):
        return ""
    parts = unicodedata.normalize("NFD", character) if strips_accents else character
    kept = (part for part in parts if not (strips_accents and unicodedata.category(part) == "Mn"))
    text = "".join(f" {part} " if _stands_alone(part) else part for part in kept)
    return text.lower() if lower_case else text


def _stands_alone(character: str) -> bool:
    is_punctuation = character in string.punctuation or unicodedata.category(character).startswith("P")
    return is_punctuation or bool(_IDEOGRAPH.match(character))
