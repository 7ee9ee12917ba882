import pytest

from homeserve.config import units


@pytest.mark.parametrize(
    ("parse", "typed", "meant"),
    [
        *(
            (units.parse_tokens, typed, 8192)
            for typed in (8192, 8192.0, "8192", "8k", " 8 K", "8,192", "8_192")
        ),
        (units.parse_tokens, "1.5k", 1536),
        (units.parse_bytes, "12GiB", 12 * 2**30),
        (units.parse_bytes, "12g", 12 * 2**30),
        (units.parse_bytes, "12 GB", 12 * 10**9),
        (units.parse_bytes, "0.5MiB", 2**19),
        (units.parse_seconds, "500ms", 0.5),
        (units.parse_seconds, "10 min", 600),
        (units.parse_share, "20%", 0.2),
    ],
)
def test_quantities_mean_what_people_mean(parse, typed, meant):
    assert parse(typed) == meant


@pytest.mark.parametrize("parse", [units.parse_count, units.parse_tokens, units.parse_bytes])
@pytest.mark.parametrize(
    "typed", [True, None, [4], "", "1,5", "0,500", 8.192, "8 bananas", "nan", "1e999999"]
)
def test_what_is_unclear_is_refused_not_guessed(parse, typed):
    with pytest.raises(ValueError, match="expected"):
        parse(typed)
