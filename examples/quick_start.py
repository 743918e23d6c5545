"""A raw table in, probabilities out: text, dates and gaps need no preparation.

pip install . pandas
python examples/quick_start.py
"""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split

import deeptlf_kernels as dk


def customers(rows: int) -> tuple[pd.DataFrame, np.ndarray]:
    """A generated table, in which new customers on dear monthly plans tend to leave."""
    rng = np.random.default_rng(0)
    days, charge = rng.integers(1500, size=rows), rng.lognormal(4, 0.4, rows)
    plan = rng.choice(["monthly", "yearly", "two years"], rows)
    risk = 3 * (plan == "monthly") * (charge > 50) + 2 * (days < 300) - 2.5
    table = {
        "plan": plan,
        "joined": pd.Timestamp("2025-01-01") - pd.to_timedelta(days, "D"),
        "charge": np.where(rng.random(rows) < 0.05, np.nan, charge),
        "paperless": rng.random(rows) < 0.5,
    }
    return pd.DataFrame(table), np.where(rng.logistic(size=rows) < risk, "left", "stayed")


def main(rows: int = 4000) -> float:
    X_train, X_test, y_train, y_test = train_test_split(*customers(rows), random_state=0)
    model = dk.HybridClassifier(random_state=0).fit(X_train, y_train)

    with tempfile.TemporaryDirectory() as folder:
        model.save(Path(folder) / "churn.safetensors")
        model = dk.load(Path(folder) / "churn.safetensors")

    loss = log_loss(y_test, model.predict_proba(X_test))
    print(f"accuracy {model.score(X_test, y_test):.3f}, log loss {loss:.3f}")
    return loss


if __name__ == "__main__":
    main()
