"""Parse counts, sizes, times and shares as people type them. A ValueError says what was expected."""

import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Annotated

from pydantic import BeforeValidator

KIB, MIB, GIB = 1024, 1024**2, 1024**3

# A comma only ever groups three digits: "1,5" is refused rather than read as 15.
_QUANTITY = re.compile(
    r"(?P<number>[+-]?(?:(?:[1-9]\d{0,2}(?:[, ]\d{3})+|\d+(?:_\d+)*)(?:\.\d*)?|\.\d+)(?:e[+-]?\d{1,2})?)"
    r" ?(?P<unit>[a-z%]*)"
)
_POINT_OR_THOUSANDS = re.compile(r"[+-]?(?P<whole>[1-9]\d{0,2})\.(?P<rest>\d{3})(?![\d.])")
_TOKEN_UNITS = {"": 1, "k": KIB, "m": MIB}
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_TIME_UNITS = {
    name: seconds
    for names, seconds in (
        (("ms",), Fraction(1, 1000)),
        (("", "s", "sec", "second", "seconds"), Fraction(1)),
        (("m", "min", "minute", "minutes"), Fraction(60)),
        (("h", "hour", "hours"), Fraction(3600)),
    )
    for name in names
}


def check_unambiguous(value: object, *, always: bool = False) -> None:
    """Refuse text such as `16.000`, which is sixteen in English and sixteen thousand in German.

    A round number such as `3.600` is in doubt, while `1.125` is taken for a fraction, unless `always`.
    """
    match = _POINT_OR_THOUSANDS.match(value.strip()) if isinstance(value, str) else None
    if match and (always or match["rest"].endswith("0")):
        raise ValueError(
            f"expected {match['whole']}{match['rest']} or {float(match[0]):g}, since that point could mark "
            "either thousands or decimals"
        )


def _parse(value: object, units: Mapping[str, int | Fraction], expected: str) -> Fraction:
    text = " ".join(str(value).lower().split()) if isinstance(value, str | int | float) else ""
    match = _QUANTITY.fullmatch(text) if len(text) < 64 else None
    if match is None or match["unit"] not in units:
        raise ValueError(f"expected {expected}")
    return Fraction(re.sub("[, _]", "", match["number"])) * units[match["unit"]]


def _parse_whole(value: object, units: Mapping[str, int], expected: str) -> int:
    amount = _parse(value, units, expected)
    if amount.denominator != 1 or abs(amount) >= 2**63:
        raise ValueError(f"expected {expected}")
    check_unambiguous(value)
    return int(amount)


def parse_count(value: object) -> int:
    return _parse_whole(value, {"": 1}, "a whole number")


def parse_tokens(value: object) -> int:
    """Parse a count of tokens. `8k` is 8,192, as on model cards."""
    return _parse_whole(value, _TOKEN_UNITS, "a whole number of tokens, such as 8192 or 8k")


def parse_bytes(value: object) -> int:
    """Parse a size in bytes. `12GiB` and `12G` count in 1,024s, `12GB` in 1,000s."""
    expected = "a size, such as 512MiB or 12GiB"
    if str(value).strip()[-1:].isalpha():
        if not re.search("(?i)[gt]", str(value)):  # nobody has thousands of gigabytes
            check_unambiguous(value, always=True)
        return round(_parse(value, _BYTE_UNITS, expected))
    return _parse_whole(value, _BYTE_UNITS, expected)  # 1.5 with no unit is a slip, not a byte and a half


def parse_seconds(value: object) -> float:
    check_unambiguous(value)
    return float(_parse(value, _TIME_UNITS, "seconds, or a time such as 500ms, 30s, 10m or 2h"))


def parse_number(value: object) -> float:
    return float(_parse(value, {"": 1}, "a number, such as 5 or 2.5"))


def parse_rate(value: object) -> float:
    """Parse a number that has no upper bound, and so could be in the thousands."""
    check_unambiguous(value)
    return parse_number(value)


def parse_share(value: object) -> float:
    return float(_parse(value, {"": 1, "%": Fraction(1, 100)}, "a share, such as 0.2 or 20%"))


# Field types for any pydantic model that people type into.
Count = Annotated[int, BeforeValidator(parse_count)]
Tokens = Annotated[int, BeforeValidator(parse_tokens)]
Bytes = Annotated[int, BeforeValidator(parse_bytes)]
Seconds = Annotated[float, BeforeValidator(parse_seconds)]
Number = Annotated[float, BeforeValidator(parse_number)]
Rate = Annotated[float, BeforeValidator(parse_rate)]
Proportion = Annotated[float, BeforeValidator(parse_share)]
