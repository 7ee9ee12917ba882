import numpy as np

from homeserve.chat.repetition import LoopBreaker

TOKENS = {'"]': 0, '",': 1, "]": 2}
WORDS = range(10, 400)


def steered(reply, *, in_string=True):
    breaker = LoopBreaker(lambda text: [TOKENS[text]] if text in TOKENS else [9, 9])
    for token in reply:
        breaker.accept(token)
    logits = np.zeros(WORDS.stop, np.float32)
    if not in_string:
        logits[WORDS.start :] = -np.inf
    breaker.steer(logits)
    return {text: logits[token] for text, token in TOKENS.items() if logits[token]}


def test_a_long_list_of_different_items_is_left_alone():
    assert not steered([token for word in WORDS for token in (word, TOKENS['",'])])


def test_a_few_equal_items_are_left_alone():
    assert not steered([10, 11, TOKENS['",']] * 12)


def test_a_loop_is_pressed_ever_harder_towards_a_way_out_that_it_has_not_been_taking():
    early, late = (steered([10, 11, TOKENS['",']] * rounds) for rounds in (20, 60))
    assert list(early) == list(late) == ['"]']
    assert 0 < early['"]'] < 5 < 20 < late['"]']


def test_a_bare_bracket_is_a_way_out_only_outside_a_string():
    assert "]" in steered([10, 11] * 40, in_string=False)
    assert "]" not in steered([10, 11] * 40)


def test_the_pressure_ends_with_the_loop():
    assert not steered([10, 11] * 100 + [12])
