"""`scaler demo`: price European options by Monte Carlo on a local cluster, and compare with Black-Scholes prices."""

import math
import random
import threading
import time
from statistics import NormalDist
from typing import NamedTuple

lazy from tqdm import tqdm

from scaler.cli.options import parse_positive_integer
from scaler.cli.parser import Parser
from scaler.errors import ScalerError
lazy from scaler import Client, SchedulerClusterCombo

SPOT_PRICE = 100.0
INTEREST_RATE = 0.03
PATHS_PER_TASK = 500
MAX_STANDARD_ERRORS = 5  # a correct estimate exceeds this with a probability below one in a million

_HELP = """\
Price an option book by Monte Carlo on a local cluster, and check it against the
closed form.

Example: scaler demo --options 1000 --workers 4
"""


class Option(NamedTuple):
    sign: int  # 1 for a call, -1 for a put
    strike: float
    maturity_years: float
    volatility: float


def simulate_payoffs(option: Option, seed: int) -> tuple[float, float]:
    """Simulate PATHS_PER_TASK paths from `seed`. Return the sum and the sum of squares of the payoffs of `option`."""
    drift = (INTEREST_RATE - option.volatility**2 / 2) * option.maturity_years
    deviation = option.volatility * math.sqrt(option.maturity_years)
    discount_factor = math.exp(-INTEREST_RATE * option.maturity_years)
    gauss = random.Random(seed).gauss
    final_prices = [SPOT_PRICE * math.exp(gauss(drift, deviation)) for _ in range(PATHS_PER_TASK)]
    payoffs = [discount_factor * max(0.0, option.sign * (price - option.strike)) for price in final_prices]
    return sum(payoffs), math.sumprod(payoffs, payoffs)


def compute_black_scholes_price(option: Option) -> float:
    deviation = option.volatility * math.sqrt(option.maturity_years)
    d1 = (math.log(SPOT_PRICE / option.strike) + INTEREST_RATE * option.maturity_years) / deviation + deviation / 2
    sign, cdf = option.sign, NormalDist().cdf
    discounted_strike = option.strike * math.exp(-INTEREST_RATE * option.maturity_years)
    return sign * (SPOT_PRICE * cdf(sign * d1) - discounted_strike * cdf(sign * (d1 - deviation)))


def main(arguments: list[str]) -> None:
    parser = Parser("scaler demo", "[OPTIONS]", _HELP)
    for flag, destination, default, help_text in (
        ("--options", "option_count", 200, "The number of options. Default: %(default)s."),
        ("--tasks-per-option", "tasks_per_option", 100, f"A task has {PATHS_PER_TASK} paths. Default: %(default)s."),
        ("--workers", "worker_count", None, "The number of workers. Default: one per CPU."),
    ):
        parser.add_argument(
            flag, dest=destination, type=parse_positive_integer, default=default, metavar="N", help=help_text
        )
    run_demo(**parser.parse_arguments(arguments))


def run_demo(option_count: int, tasks_per_option: int, worker_count: int | None) -> None:
    """Price `option_count` random options with `tasks_per_option` tasks each, on `worker_count` workers."""
    rng = random.Random(1)
    options = [
        Option(rng.choice((1, -1)), rng.uniform(85, 115), rng.uniform(0.5, 3), rng.uniform(0.15, 0.5))
        for _ in range(option_count)
    ]
    task_count, paths_per_option = option_count * tasks_per_option, tasks_per_option * PATHS_PER_TASK
    estimates, variances = [], []
    tqdm.set_lock(threading.RLock())  # the default lock allocates a multiprocessing semaphore
    with (
        SchedulerClusterCombo(worker_count) as cluster,
        Client(cluster.get_address()) as client,
        # With `disable=None`, the bar appears only on a terminal.
        tqdm(desc=f"Pricing {option_count} options", total=task_count, unit=" tasks", disable=None) as progress_bar,
    ):
        started_at = time.perf_counter()
        task_options = (option for option in options for _ in range(tasks_per_option))
        results = client.imap(simulate_payoffs, task_options, range(task_count))
        for _ in options:
            payoff_sum, square_sum = map(sum, zip(*(next(results) for _ in range(tasks_per_option)), strict=True))
            estimates.append(payoff_sum / paths_per_option)
            variances.append((square_sum / paths_per_option - estimates[-1] ** 2) / paths_per_option)
            progress_bar.update(tasks_per_option)
        seconds = time.perf_counter() - started_at
    exact_prices = list(map(compute_black_scholes_price, options))
    max_error = max(
        abs(estimate - exact_price) / math.sqrt(variance)
        for estimate, exact_price, variance in zip(estimates, exact_prices, variances, strict=True)
    )
    path_count = task_count * PATHS_PER_TASK
    print(f"Monte Carlo  {sum(estimates):10,.2f} +/- {math.sqrt(sum(variances)):.2f}")
    print(f"Closed form  {sum(exact_prices):10,.2f}")
    print(f"{task_count:,} tasks and {path_count:,} paths in {seconds:.2f} s: {task_count / seconds:,.0f} tasks/s")
    if max_error > MAX_STANDARD_ERRORS:
        raise ScalerError(f"an option's price is {max_error:.1f} standard errors from its closed form")
    print(f"Every price agrees with its closed form, within {max_error:.1f} standard errors.")
