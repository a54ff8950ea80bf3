"""A duration is a `timedelta`, or a number of seconds."""

import math
from datetime import timedelta

Duration = float | timedelta

# Stands in for a timeout that is too long to add to the clock.
_FOR_EVER_S = 30 * 365 * 24 * 3600


def seconds(duration: Duration) -> float:
    length = duration.total_seconds() if isinstance(duration, timedelta) else duration
    if math.isnan(length):
        raise ValueError("a duration must be a number")
    return length


def optional_seconds(duration: Duration | None) -> float | None:
    return None if duration is None else min(seconds(duration), _FOR_EVER_S)


def milliseconds(duration: Duration) -> int:
    """Only zero comes to 0, which for a setting means no limit or the default."""
    length = seconds(duration)
    if length < 0:
        raise ValueError(f"a duration cannot be negative, and this is {duration!r}")
    return max(round(length * 1000), int(length > 0))


def optional_milliseconds(duration: Duration | None) -> int | None:
    return None if duration is None else milliseconds(duration)
