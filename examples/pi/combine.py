"""Adds up the samples in the files given, and prints the estimate of pi."""

import sys
from pathlib import Path

samples = [Path(name).read_text().split() for name in sys.argv[1:]]
inside, thrown = (sum(map(int, column)) for column in zip(*samples, strict=True))
print(f"pi is about {4 * inside / thrown:.4f}, from {thrown:,} darts in {len(samples)} sub-tasks")
