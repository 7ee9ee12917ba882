"""The real tokenizer child, which aborts on the word CRASH and never returns from the word HANG."""

import os
import time

from homeserve.kinds.text.tokenizer.__main__ import VocabularyAnswerer
from homeserve.process.channel import answer_questions

answer = VocabularyAnswerer.answer


def faulty_answer(self, question):
    # A schema's words only do harm once they are in a grammar.
    text = getattr(question, "grammar", None) or getattr(question, "prompt", "")
    if "CRASH" in text:
        os.abort()
    if "HANG" in text:
        time.sleep(3600)
    return answer(self, question)


if __name__ == "__main__":
    VocabularyAnswerer.answer = faulty_answer
    answer_questions(VocabularyAnswerer)
