"""Lengths of time as people type them."""

import math
import re

UNITS = {
    name: seconds
    for names, seconds in [
        ("ms msec millisecond milliseconds", 0.001),
        ("s sec secs second seconds", 1),
        ("m min mins minute minutes", 60),
        ("h hr hrs hour hours", 3600),
        ("d day days", 86_400),
        ("w wk wks week weeks", 604_800),
    ]
    for name in names.split()
}
PART = re.compile(r"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)\s*([a-z]+)(?:\s*,)?\s*")


def parse_duration(text: str) -> float:
    """Seconds. A number needs its unit: a bare 90 could be seconds of tuning or days of age."""
    typed, at, seconds = text.strip().lower(), 0, 0.0
    while (part := PART.match(typed, at)) and part[2] in UNITS:
        seconds += float(part[1]) * UNITS[part[2]]
        if (at := part.end()) == len(typed) and math.isfinite(seconds):
            return seconds
    raise ValueError(f"{text!r} is not a duration; write a number and a unit (s, m, h, d or w), as in 90s, 1h30m or 2d")
