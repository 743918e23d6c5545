import json

import numpy as np
import pandas as pd
import pytest

from benchmarks import sign_off
from benchmarks.datasets import Dataset


def test_the_untimed_checks_write_their_figures(tmp_path, monkeypatch):
    def load(_, name):
        columns = [column for signs in sign_off.CONSTRAINTS.values() for column in signs]
        X = pd.DataFrame(np.random.default_rng(0).normal(size=(140, 4)), columns=columns)
        y = X.MedInc if name == "california" else (X.PAY_0 > 0) * 1
        return Dataset(name, X, y, "", None, None, [])

    def short(family, X, y, fit=sign_off.fit, **settings):
        return fit(family, X, y, n_networks=1, max_epochs=2, **settings)

    monkeypatch.setattr(sign_off, "load", load)
    monkeypatch.setattr(sign_off, "fit", short)
    checks = ["balance", "constraint", "quantiles"]
    sign_off.main([*checks, "--data", "", "--models", "NeuroTree", "--out", str(tmp_path)])
    report = json.loads((tmp_path / "sign_off.json").read_text())
    assert report["balance, NeuroTree, credit_default"] == pytest.approx(1, abs=0.01)
    assert max(report["constraint, XGBoost, california"]) < 0.2
    assert np.all(np.diff(report["quantiles, NeuroTree, california"]) > 0)
