"""What a fit shows: its progress, its learning curves and its summary."""

import io
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import TimeSeriesSplit

import deeptlf_kernels as dk

from .common import quick, table

X, Y = table(200)


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


@pytest.mark.parametrize("stream", [Terminal, Notebook, io.StringIO])
def test_one_bar_goes_through_a_whole_fit(stream, monkeypatch):
    monkeypatch.setattr(sys, "stderr", shown := stream())
    settings = {"members": ["booster", "mlp"], "cv": TimeSeriesSplit(2), "n_networks": 2}
    quick(dk.HybridRegressor, verbose=True, **settings).fit(X, Y)
    text, in_log = shown.getvalue(), stream is io.StringIO
    lines = [*filter(None, text.splitlines())]
    assert ("\r" not in text) if in_log else (text.count("\n") == 1)
    shares = [int(re.match(r" *(\d+)%.* \d\d:\d\d<", line)[1]) for line in lines]
    assert shares == sorted(shares) and len(set(shares)) > 4 and shares[-1] == 100
    assert re.search("(?s)fold 1/2, mlp, epoch 3, valid_loss.*blending.*refit 2/2.*done", text)


def test_a_fit_that_fails_ends_its_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", shown := Terminal())
    with pytest.raises(ZeroDivisionError):
        quick(dk.NeuroTreeRegressor, verbose=True, callback=lambda _: 1 / 0).fit(X, Y)
    assert re.search(r"stopped *\n$", shown.getvalue()) and "100%" not in shown.getvalue()


def test_each_curve_has_a_family_and_a_fold():
    model = quick(dk.HybridRegressor, members=["mlp", "neurotree"], n_networks=2).fit(X, Y)
    curves = pd.DataFrame(model.history_).pivot(index="epoch", columns=["family", "fold"])
    assert {("mlp", 0), ("neurotree", 0), ("mlp", 1)} <= {*curves.valid_loss}


@pytest.mark.filterwarnings("ignore:.*column")
def test_the_summary_tells_how_each_column_was_read_and_each_family_did():
    rows = X.assign(id=[f"n{k}" for k in range(200)], blank=None, one=1, exposure=0.0)
    rows["price"] = [f"${k}.50" for k in range(200)]
    model = quick(dk.HybridRegressor, members=["booster", "mlp"], learning_rate=1e-9)
    text = model.set_params(offset_column="exposure", eval_metric="r2").fit(rows, Y).summary()
    for line in [
        rf"Validation score \(r2\): {model.best_score_:.5g}",
        rf"booster +1 +0\.\d+ +{model.weights_['booster']:.3f}",
        r"mlp +1 +-?0\.\d+ +0\.\d+",
        rf"size +{model.feature_importances_[0]:.3f} +number; {X['size'].isna().mean():.1%} gaps",
        r"colour +\S+ +3 labels: 'blü', 'green', 'red'",
        r"id +0\.000 +dropped: .* 200 labels .* identifier",
        r"blank +0\.000 +dropped: no values.*",
        r"one +0\.000 +dropped: one value in every row",
        r"exposure +0\.000 +offset",
        r"price +\S+ +number; from text.* '\$'",
    ]:
        assert re.search(f"(?m)^{line}$", text), line


def test_it_names_the_columns_that_were_derived():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.integers(0, 12, (1500, 3)), columns=["a", "b", "c"]).astype("category")
    y = rng.normal(size=(12, 12))[rows.a, rows.b] + rng.normal(0, 0.1, 1500)
    model = quick(dk.HybridRegressor, members=["booster"]).fit(rows, y)
    assert len(re.findall(r"(?m)^[ab] .*; derived: a & b", model.summary())) == 2
    assert model.feature_importances_ == pytest.approx([0.5, 0.5, 0], abs=0.05)


def test_names_and_labels_stay_text():
    name, label = "<script>alert(1)</script>\n\x1b[2J", "</td><img src=x>&amp;"
    rows = pd.DataFrame({name: np.where(Y > 0, label, "$b$")})
    model = quick(dk.NeuroTreeRegressor)
    assert "read as" not in model._repr_html_()
    page = model.fit(rows, Y)._repr_mimebundle_()["text/html"]
    assert "sk-top-container" in page and "<script>alert" not in page and "<img" not in page
    cells = [*ElementTree.fromstring(page[page.index('<div class="tex2jax') :]).itertext()]
    assert cells[-3:] == [repr(name)[1:-1], "1.000", f"2 labels: '$b$', {label!r}"]
    assert cells[-3] in model.summary() and "\x1b" not in model.summary()
    with sklearn.config_context(display="text"):
        assert list(model._repr_mimebundle_()) == ["text/plain"]


def test_a_frozen_ensemble_reads_the_columns():
    rows = X[["size", "colour"]].astype({"colour": "category"})
    frozen = FrozenEstimator(HistGradientBoostingRegressor(max_iter=3).fit(rows, Y))
    text = quick(dk.DeepTLFRegressor, estimator=frozen).fit(rows, Y).summary()
    assert re.search(r"size .* number, as the ensemble.*\ncolour .* labels, as the ensemble", text)
