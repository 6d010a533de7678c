"""Prices European calls by Monte Carlo on the cluster, and compares them with the Black-Scholes formula."""

import argparse
import math
import random
from functools import partial
from statistics import NormalDist, fmean, stdev

import packhorse

SPOT, RATE, VOLATILITY, YEARS = 100, 0.05, 0.2, 1
STRIKES = (80, 90, 100, 110, 120)
PATHS_PER_CALL = 1000

DISCOUNT, SPREAD = math.exp(-RATE * YEARS), VOLATILITY * math.sqrt(YEARS)


def simulate(strike: float, seed: int) -> float:
    """The mean discounted payoff of some paths. With its own seed, a call gives the same answer on any host."""
    rng = random.Random(f"{strike} {seed}")
    prices = (rng.lognormvariate(math.log(SPOT / DISCOUNT) - SPREAD**2 / 2, SPREAD) for _ in range(PATHS_PER_CALL))
    return DISCOUNT * fmean(max(price - strike, 0) for price in prices)


def black_scholes(strike: float) -> float:
    upper = math.log(SPOT / (strike * DISCOUNT)) / SPREAD + SPREAD / 2
    return SPOT * NormalDist().cdf(upper) - strike * DISCOUNT * NormalDist().cdf(upper - SPREAD)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paths", type=int, default=2_000_000, help="for each strike")
    seeds = range(max(2, parser.parse_args().paths // PATHS_PER_CALL))
    print("Strike  Simulated   Error  Formula")
    with packhorse.Executor() as executor:
        # `map` submits at once, so the cluster works on all of the strikes while we wait for the first.
        runs = {strike: executor.map(partial(simulate, strike), seeds) for strike in STRIKES}
        for strike, run in runs.items():
            means = list(run)
            error = stdev(means) / math.sqrt(len(means))
            print(f"{strike:6}{fmean(means):11.3f}{error:8.3f}{black_scholes(strike):9.3f}")


if __name__ == "__main__":
    main()
