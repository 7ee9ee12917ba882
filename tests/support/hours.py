"""Hours for a person's rules, so that a test need not set the clock."""

from datetime import datetime, timedelta


def hours_from_now(start_hours, end_hours):
    return "-".join(f"{datetime.now() + timedelta(hours=hours):%H:%M}" for hours in (start_hours, end_hours))
