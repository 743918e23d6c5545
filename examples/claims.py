"""A claim frequency model, from a raw table to a saved file, with the checks that a tariff needs.

    pip install ".[explain,parquet]" pandas matplotlib
    python examples/claims.py fremtpl2.parquet [--out DIR]

The table is freMTPL2freq (Dutang and Charpentier, CASdatasets): the claims of 678,013 motor
policies, each observed for `Exposure` years.
"""

import argparse
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import shap
from sklearn.metrics import mean_poisson_deviance
from sklearn.model_selection import GroupShuffleSplit
from xgboost import XGBRegressor

import deeptlf_kernels as dk

NUMBERS = ["BonusMalus", "DrivAge", "VehAge", "VehPower", "Density"]
LABELS = ["Area", "Region", "VehBrand", "VehGas"]
COLUMNS = NUMBERS + LABELS
# A worse record must never make a policy cheaper.
RISING = {"BonusMalus": 1}


def main(policies: pd.DataFrame, out: Path, **settings: Any) -> dict[str, float]:
    # One contract often fills several rows, and nothing but their equal columns says so.
    policies = policies.astype(dict.fromkeys(LABELS, "category"))
    contract = policies.groupby(COLUMNS, observed=True, dropna=False).ngroup()
    train, test = split(policies.assign(contract=contract, offset=np.log(policies.Exposure)))

    # With the log of the exposure as offset, the model learns claims per year.
    model = dk.NeuroTreeRegressor(
        loss="poisson",
        offset_column="offset",
        monotonic_cst=RISING,
        n_trees=64,
        random_state=0,
        **settings,
    )
    model.fit(train[[*COLUMNS, "offset"]], train.ClaimNb, groups=train.contract)

    # What is checked is the file that will be used.
    out.mkdir(parents=True, exist_ok=True)
    model.save(out / "claims.safetensors")
    model = dk.load(out / "claims.safetensors")

    expected = model.predict(test)
    one_rate = test.Exposure * train.ClaimNb.sum() / train.Exposure.sum()
    some = test[COLUMNS][:200]
    by_record = [model.predict(some.assign(BonusMalus=level), offset=0) for level in range(50, 231)]
    found = {
        "test deviance": mean_poisson_deviance(test.ClaimNb, expected),
        "test deviance of XGBoost": mean_poisson_deviance(test.ClaimNb, xgboost(train, test)),
        "test deviance of one rate": mean_poisson_deviance(test.ClaimNb, one_rate),
        "training balance": model.predict(train).sum() / train.ClaimNb.sum(),
        "test balance": expected.sum() / test.ClaimNb.sum(),
        "share of rates that ever fall": (np.diff(by_record, axis=0) < 0).any(axis=0).mean(),
    }
    for name, value in found.items():
        print(f"{name}: {value:.5f}")

    draw_calibration(test.assign(expected=expected), out / "calibration.png")

    # Why the dearest of these policies is dear, in the log of its claims per year.
    dearest = some.iloc[[model.predict(some, offset=0).argmax()]]
    reasons = model.explain(dearest, background=train[COLUMNS])
    shap.plots.waterfall(reasons[0], show=False)
    plt.savefig(out / "reasons.png", bbox_inches="tight")
    plt.close()
    return found


def split(rows: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """A fifth of the contracts are held out."""
    splitter = GroupShuffleSplit(test_size=0.2, random_state=0)
    kept, held = next(splitter.split(rows, groups=rows.contract))
    return rows.iloc[kept], rows.iloc[held]


def xgboost(train: pd.DataFrame, test: pd.DataFrame) -> np.ndarray:
    """The claims expected by an early-stopped booster under the same constraint."""
    start = np.log(train.ClaimNb.sum() / train.Exposure.sum())
    train, valid = split(train)
    booster = XGBRegressor(
        objective="count:poisson",
        monotone_constraints=RISING,
        enable_categorical=True,
        n_estimators=3000,
        learning_rate=0.05,
        subsample=0.8,
        colsample_bytree=0.8,
        early_stopping_rounds=50,
    ).fit(
        train[COLUMNS],
        train.ClaimNb,
        base_margin=start + train.offset,
        eval_set=[(valid[COLUMNS], valid.ClaimNb)],
        base_margin_eval_set=[start + valid.offset],
        verbose=False,
    )
    return booster.predict(test[COLUMNS], base_margin=start + test.offset)


def draw_calibration(rows: pd.DataFrame, path: Path) -> None:
    """Observed against predicted claims per year, in tenths by the prediction."""
    tenth = pd.qcut(rows.expected / rows.Exposure, 10, labels=False, duplicates="drop")
    sums = rows.groupby(tenth)[["expected", "ClaimNb", "Exposure"]].sum()
    rates = sums.div(sums.Exposure, axis=0)
    figure, axes = plt.subplots(layout="constrained")
    axes.errorbar(rates.expected, rates.ClaimNb, 2 * sums.expected**0.5 / sums.Exposure, fmt="o")
    axes.axline((0, 0), slope=1, color="black", linewidth=0.8)
    axes.set(xlabel="predicted claims per year", ylabel="observed, with two standard errors")
    figure.savefig(path)
    plt.close(figure)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("table", help="a Parquet file")
    parser.add_argument("--out", type=Path, default=Path("build"), help="for the model and plots")
    args = parser.parse_args()
    main(pd.read_parquet(args.table), args.out, verbose=True)
