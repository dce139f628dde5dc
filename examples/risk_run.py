"""Value at risk of many option books under one set of market scenarios, which each worker process loads only once.

Requires NumPy: python examples/risk_run.py
"""

import math
from dataclasses import dataclass

import numpy as np

from scaler import Client

STOCK_COUNT, SCENARIO_COUNT, BOOK_COUNT, TRADES_PER_BOOK = 200, 5000, 40, 50
INTEREST_RATE = 0.03


@dataclass
class Market:
    spots: np.ndarray
    volatilities: np.ndarray
    scenario_spots: np.ndarray  # next-day prices, with one row per stock and one column per scenario


def generate_market(rng):
    spots, volatilities = rng.uniform(20, 200, STOCK_COUNT), rng.uniform(0.15, 0.5, STOCK_COUNT)
    shocks = 0.6 * rng.normal(size=SCENARIO_COUNT) + 0.8 * rng.normal(size=(STOCK_COUNT, SCENARIO_COUNT))
    return Market(spots, volatilities, spots[:, None] * np.exp(shocks * volatilities[:, None] / math.sqrt(252)))


def price_call_option(spot, strike, volatility, years):
    """Return the Black-Scholes price of a call option, given `spot`, `strike`, `volatility` and `years` to expiry."""
    normal_cdf = np.vectorize(lambda x: math.erfc(-x / math.sqrt(2)) / 2)
    total_volatility = volatility * math.sqrt(years)
    d1 = (np.log(spot / strike) + INTEREST_RATE * years) / total_volatility + total_volatility / 2
    return spot * normal_cdf(d1) - strike * math.exp(-INTEREST_RATE * years) * normal_cdf(d1 - total_volatility)


def compute_profit_and_loss(market, book):
    """Return the profit and loss of `book` in each scenario of `market`."""
    total = np.zeros(SCENARIO_COUNT)
    for stock, quantity, moneyness, years in book:
        option_parameters = moneyness * market.spots[stock], market.volatilities[stock], years
        current_price = price_call_option(market.spots[stock], *option_parameters)
        total += quantity * (price_call_option(market.scenario_spots[stock], *option_parameters) - current_price)
    return total


def compute_value_at_risk(profit_vectors):
    """Return the 99% value at risk of the sum of `profit_vectors`."""
    return -np.quantile(sum(profit_vectors), 0.01)


def generate_trade(rng):
    """Return a random (stock index, quantity, moneyness, years to expiry) from `rng`."""
    return rng.integers(STOCK_COUNT), rng.integers(-100, 100), rng.uniform(0.8, 1.2), rng.uniform(0.25, 2)


rng = np.random.default_rng(1)
books = [[generate_trade(rng) for _ in range(TRADES_PER_BOOK)] for _ in range(BOOK_COUNT)]

with Client() as client:
    market = client.send_object(generate_market(rng), shared=True)
    profit_vectors = [client.submit(compute_profit_and_loss, market, book) for book in books]
    # The futures are passed as arguments, so the client never downloads the profit vectors.
    book_risks = [client.submit(compute_value_at_risk, [profit_vector]) for profit_vector in profit_vectors]
    firm_risk = client.submit(compute_value_at_risk, profit_vectors)
    print(f"Sum of the books' 99% values at risk: {sum(risk.result() for risk in book_risks):,.0f}")
    print(f"Value at risk of the whole firm:      {firm_risk.result():,.0f}")
