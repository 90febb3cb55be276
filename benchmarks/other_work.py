"""Bursts of work of 0.2 to 3 s that fill a third of the time, as another user of the machine would make.

Usage: other_work.py SEED
"""

import random
import sys
import time


def main(seed: str) -> None:
    chance = random.Random(seed)
    while True:
        time.sleep(chance.uniform(0.4, 6))
        end = time.monotonic() + chance.uniform(0.2, 3)
        while time.monotonic() < end:
            pass


if __name__ == "__main__":
    main(*sys.argv[1:])
