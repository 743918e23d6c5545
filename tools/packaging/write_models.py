"""Fill a folder with each library's model files, and the library's own answers for some records."""

import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
from catboost import CatBoostClassifier
from lightgbm import LGBMClassifier
from xgboost import XGBClassifier


def main(folder: Path) -> None:
    rng = np.random.default_rng(0)
    age, plan = rng.normal(40, 10, 400).round(), rng.choice(list("abcde"), 400)
    y = (age > 40) ^ (plan == "b") ^ (rng.random(400) < 0.1)
    X = pd.DataFrame({"age": np.where(age % 9, age, np.nan), "plan": pd.Categorical(plan)})

    xgboost = XGBClassifier(n_estimators=10, enable_categorical=True, n_jobs=1).fit(X, y)
    xgboost.save_model(folder / "xgboost.json")
    xgboost.save_model(folder / "xgboost.ubj")
    lightgbm = LGBMClassifier(n_estimators=10, verbose=-1, n_jobs=1).fit(X, y)
    lightgbm.booster_.save_model(folder / "lightgbm.txt")
    catboost = CatBoostClassifier(10, verbose=0, allow_writing_files=False, thread_count=1)
    catboost.fit(X, y, cat_features=["plan"]).save_model(str(folder / "catboost.cbm"))

    models = {"xgboost": xgboost, "lightgbm": lightgbm, "catboost": catboost}
    expected = {name: np.asarray(m.predict_proba(X))[:, 1].tolist() for name, m in models.items()}
    records = json.loads(X.to_json(orient="records"))
    (folder / "answers").write_text(json.dumps({"records": records, "expected": expected}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
