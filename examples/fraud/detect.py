"""Makes up two months of payments, computes their features with f3.compute, and fits a linear score."""

import numpy as np
import pyarrow as pa
from features import features, fraud

import f3

DAY = np.timedelta64(86_400, "s")
START = np.datetime64("2026-01-01T00:00:00")
PAYMENTS, CUSTOMERS, TERMINALS, DAYS = 60_000, 500, 400, 60


def simulate(seed=1):
    """Fraud is an unusually large payment, or any payment at a terminal in the month after it was hacked."""
    rng = np.random.default_rng(seed)
    day = np.sort(rng.uniform(0, DAYS, PAYMENTS))
    customer, terminal = rng.integers(CUSTOMERS, size=PAYMENTS), rng.integers(TERMINALS, size=PAYMENTS)
    amount = rng.uniform(10, 100, CUSTOMERS)[customer] * rng.lognormal(0, 0.3, PAYMENTS)
    stolen = rng.random(PAYMENTS) < 0.005
    hacked_on = np.where(rng.random(TERMINALS) < 0.03, rng.uniform(0, DAYS, TERMINALS), np.inf)[terminal]
    return pa.table(
        {
            "TRANSACTION_ID": np.arange(PAYMENTS),
            "TX_DATETIME": START + day * DAY,
            "CUSTOMER_ID": customer,
            "TERMINAL_ID": terminal,
            "TX_AMOUNT": np.round(np.where(stolen, 5 * amount, amount), 2),
            "TX_FRAUD": (stolen | ((hacked_on < day) & (day < hacked_on + 30))).astype(int),
        }
    )


def inputs(vectors):
    return np.column_stack([*(vectors[feature.name] for feature in features), np.ones(len(vectors))])


def fit(vectors):
    """A weight for each feature and then a constant, from the first 40 days."""
    known = vectors["TX_DATETIME"].to_numpy() < START + 40 * DAY
    return np.linalg.lstsq(inputs(vectors)[known], vectors["TX_FRAUD"].to_numpy()[known])[0]


def main():
    vectors = f3.compute(fraud, simulate())
    # A week is left out, as its labels would not be known yet.
    is_fraud, later = vectors["TX_FRAUD"].to_numpy(), vectors["TX_DATETIME"].to_numpy() >= START + 47 * DAY
    riskiest = np.argsort(-inputs(vectors)[later] @ fit(vectors))[:100]
    print(f"Fraud among all payments: {is_fraud[later].mean():.0%}")
    print(f"Fraud among the 100 with the highest scores: {is_fraud[later][riskiest].mean():.0%}")


if __name__ == "__main__":
    main()
