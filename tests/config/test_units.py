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
        (units.parse_bytes, "1.500 GiB", 3 * 2**29),
        (units.parse_seconds, "1.125", 1.125),
        (units.parse_seconds, "0.500", 0.5),
        (units.parse_number, "1.100", 1.1),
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


@pytest.mark.parametrize(
    ("parse", "typed", "readings"),
    [
        (units.parse_count, "50.000", "50000 or 50,"),
        (units.parse_tokens, "16.000", "16000 or 16,"),
        (units.parse_tokens, "1.500k", "1500 or 1.5,"),
        (units.parse_bytes, "64.000", "64000 or 64,"),
        (units.parse_bytes, "2.048 MiB", "2048 or 2.048,"),
        (units.parse_seconds, " 3.600s", "3600 or 3.6,"),
        (units.parse_rate, "1.200", "1200 or 1.2,"),
    ],
)
def test_a_point_that_may_mark_thousands_is_refused_with_both_readings(parse, typed, readings):
    with pytest.raises(ValueError, match=readings):
        parse(typed)
