import pytest

from homeserve.values.text import format_bytes, format_duration, format_tokens


@pytest.mark.parametrize(
    ("seconds", "shown"),
    [
        (0.0421, "42 ms"),
        (0.9996, "1.0 s"),
        (9.96, "10 s"),
        (59.6, "1m 00s"),
        (3725, "1h 02m"),
        (9e4, "1d 1h"),
    ],
)
def test_durations_roll_over_cleanly(seconds, shown):
    assert format_duration(seconds) == shown


def test_sizes_and_tokens():
    assert [format_bytes(size) for size in (0, 1536, 512 * 2**20, 4.7 * 2**30)] == [
        "0 B",
        "1.5 KiB",
        "512 MiB",
        "4.7 GiB",
    ]
    assert [format_tokens(tokens) for tokens in (0, 8192, 6000)] == ["0", "8k", "6,000"]
