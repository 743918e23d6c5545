"""A week with a model: fit it, read what it did, choose a threshold, then update it and explain.

    pip install ".[explain,parquet]" pandas matplotlib
    python examples/weekly.py bank_marketing.parquet [--out DIR]

The table is Bank Marketing (Moro, Cortez and Rita, UCI): 45,211 calls in date order, and whether
each customer then made a deposit.
"""

import argparse
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from sklearn.metrics import log_loss, precision_recall_curve

import deeptlf_kernels as dk


def main(calls: pd.DataFrame, out: Path, **settings: Any) -> dict[str, float]:
    # A call's duration is known only afterwards.
    X, y = calls.drop(columns=["y", "duration"]), calls.y == "yes"
    first, last = len(X) * 8 // 10, len(X) * 9 // 10
    past, new, coming = slice(first), slice(first, last), slice(last, None)
    figure, (curves, choice, why) = plt.subplots(1, 3, figsize=(14, 4), layout="constrained")

    # Monday: fit, and read the summary and the learning curves.
    model = dk.DeepTLFClassifier(eval_metric="roc_auc", random_state=0, **settings)
    print(model.fit(X[past], y[past]).summary())
    history = pd.DataFrame(model.history_).pivot(index="epoch", columns="fold")
    history["valid_score"].plot(ax=curves, marker=".", title="Learning curves", ylabel="AUC")

    # Tuesday: choose whom to call, on rows that the networks did not train on. Save the model.
    precision, recall, cuts = precision_recall_curve(y[past], model.oof_prediction_[:, 1])
    f1 = (2 * precision * recall / (precision + recall + 1e-12))[:-1]
    threshold = cuts[f1.argmax()]
    choice.plot(cuts, f1)
    choice.axvline(threshold, color="black", linewidth=0.8)
    choice.set(title=f"Call from {threshold:.2f}", xlabel="threshold", ylabel="F1, out of fold")
    out.mkdir(parents=True, exist_ok=True)
    model.save(out / "deposits.safetensors")

    # Friday: new calls have come in. The file is all that an update needs.
    model = dk.load(out / "deposits.safetensors")
    before = log_loss(y[coming], model.predict_proba(X[coming]))
    chance = model.partial_fit(X[new], y[new]).predict_proba(X[coming])[:, 1]
    after = log_loss(y[coming], chance)
    print(f"Log loss on the coming calls: {before:.3f} before the update, {after:.3f} after")
    model.save(out / "deposits.safetensors")

    # Why is this customer the first to call?
    best = X[coming].iloc[[np.argmax(chance)]]
    reasons = model.explain(best, background=X[new])
    effects = pd.Series(reasons.values[0], [f"{k} = {v}" for k, v in best.iloc[0].items()])
    effects.sort_values(key=abs)[-8:].plot.barh(ax=why, xlabel="log-odds", title="Why call first?")
    figure.savefig(out / "weekly.png")
    plt.close(figure)
    return {"threshold": threshold, "before": before, "after": after}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", help="a Parquet file")
    parser.add_argument("--out", type=Path, default=Path("build"), help="for the model and plots")
    args = parser.parse_args()
    main(pd.read_parquet(args.table), args.out, verbose=True)
