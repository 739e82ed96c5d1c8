"""Reads an input at each limit that the manual states, and one past it, under caps on memory and time.

The first must be read. The second must raise the DataError that names the limit. It needs some 8 GB of memory, and a
file system with sparse files.
"""

import argparse
import sys

from checks.limits.capped import tried
from checks.limits.cases import LIMITS


def main():
    parser = argparse.ArgumentParser("python -m checks.limits", description=__doc__)
    parser.add_argument("word", nargs="?", default="", help="only the limits with this in their name")
    word = parser.parse_args().word
    if not (chosen := [number for number, limit in enumerate(LIMITS) if word in limit.what]):
        parser.error(f"no limit has {word!r} in its name")
    print("| limit | read | refused |\n| --- | --- | --- |")
    has_failed = False
    for number in chosen:
        limit = LIMITS[number]
        read = tried(number, limit.within, limit.reading_mb, None) if limit.within else (True, "-")
        refused = tried(number, limit.past, limit.refusing_mb, limit.words)
        has_failed |= not (read[0] and refused[0])
        print(f"| {limit.what} | {read[1]} | {refused[1]} |", flush=True)
    sys.exit(has_failed)


if __name__ == "__main__":
    main()
