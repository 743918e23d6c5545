"""Each declined applicant's top reasons, and shap's waterfall and beeswarm, from a model file.

    pip install "./runtime[explain,parquet]" pandas matplotlib
    python examples/reasons.py model.ubj applicants.parquet [--out DIR] [--limit 0.5]

The model predicts the chance of a default, and was saved by XGBoost, LightGBM or CatBoost. None of
them need be installed here, and neither does PyTorch. To make one from the credit card table of Yeh
and Lien (UCI), on a machine that has XGBoost:

    X = pd.read_parquet("applicants.parquet").drop(columns="ID")
    y = X.pop("default.payment.next.month")
    xgboost.XGBClassifier(max_depth=4, learning_rate=0.05).fit(X, y).save_model("model.ubj")
"""

import argparse
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import shap

from deeptlf_runtime import TreeModel

N_REASONS = 3


def main(model_file: Path, applicants: pd.DataFrame, out: Path, limit: float = 0.5) -> pd.DataFrame:
    model = TreeModel.from_file(model_file, n_jobs=-1)
    risk = np.asarray(model.predict(applicants))
    declined = risk > limit
    if declined.all() or not declined.any():
        raise SystemExit(f"a limit of {limit} gives every applicant the same answer")

    # "Why was I declined?" compares an applicant with those who were approved: with all of them.
    why = model.explain(applicants[declined], background=applicants[~declined])
    reasons = pd.DataFrame(
        map(top_reasons, why.values, why.data, [why.feature_names] * len(why)),
        index=applicants.index[declined],
    )
    reasons.insert(0, "risk", risk[declined].round(3))

    out.mkdir(parents=True, exist_ok=True)
    reasons.to_csv(out / "reasons.csv", index_label="applicant")
    shap.plots.waterfall(why[0], show=False)
    save(out / "waterfall.png", f"Applicant {reasons.index[0]}: log-odds, against the approved")
    # With no background, the values are those that the model's own library gives.
    shap.plots.beeswarm(model.explain(applicants), show=False)
    save(out / "beeswarm.png", f"All {len(applicants):,} applicants: log-odds of a default")
    return reasons


def top_reasons(values: np.ndarray, cells: np.ndarray, names: list[str]) -> dict[str, str]:
    """The columns that add most to the risk. One that lowers it is no reason."""
    worst = [j for j in np.argsort(-values)[:N_REASONS] if values[j] > 0]
    shown = [cell if isinstance(cell, str) else f"{cell:.10g}" for cell in cells]
    return {f"reason {k}": f"{names[j]} is {shown[j]}" for k, j in enumerate(worst, 1)}


def save(path: Path, title: str) -> None:
    plt.gcf().suptitle(title)
    plt.savefig(path, dpi=120, bbox_inches="tight")
    plt.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("applicants", type=Path, help="a Parquet file with the model's columns")
    parser.add_argument("--out", type=Path, default=Path("reasons"))
    parser.add_argument("--limit", type=float, default=0.5, help="the highest risk to approve")
    options = parser.parse_args()
    found = main(options.model, pd.read_parquet(options.applicants), options.out, options.limit)
    print(found.head(10).to_string())
    print(f"\n{len(found):,} were declined. The list and the plots are in {options.out}/")
