"""Throws darts at a unit square, and prints how many land inside the quarter circle and how many were thrown."""

import random
import sys

DARTS = 100_000

darts = random.Random(int(sys.argv[1]))
print(sum(darts.random() ** 2 + darts.random() ** 2 < 1 for _ in range(DARTS)), DARTS)
