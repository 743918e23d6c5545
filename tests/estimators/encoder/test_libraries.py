"""What the encoder, the modules and the estimators make of each library's models."""

import pickle
import subprocess
import sys

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import RandomForestRegressor

from deeptlf_kernels import DeepTLFRegressor, HybridRegressor, SoftForest, TreeDrivenEncoder, load
from deeptlf_runtime._native import label_hash
from deeptlf_runtime.importers import ubjson
from tests.runtime.importers.probes import plain_table
from tests.runtime.importers.test_catboost import SMALL, cb
from tests.runtime.importers.test_catboost_labels import ROWS, fit, table
from tests.runtime.importers.test_lightgbm import labelled

wrap = TreeDrivenEncoder.from_model


@pytest.fixture(scope="module")
def model():
    return fit(iterations=30, max_ctr_complexity=3, nan_mode="Max")


def test_symmetric_tree_has_its_last_split_at_the_root():
    model = cb.CatBoostRegressor(**SMALL | {"iterations": 1}).fit(*plain_table())
    X = plain_table(1)[0]
    bits, leaf = wrap(model).transform(X), model.calc_leaf_indexes(X)
    np.testing.assert_array_equal(bits, leaf >> [2, 1, 1, 0, 0, 0, 0] & 1)


def test_catboosts_base_class_is_cloned():
    assert TreeDrivenEncoder(cb.CatBoost(SMALL)).fit(*plain_table()).forest_.n_trees == 3


def test_rules_name_what_they_combine(model):
    names = " ".join(wrap(model).get_feature_names_out())
    assert "Borders(city & shop; prior 0.5/1) > " in names
    assert f"(flag is #{label_hash(b'0') % 2**32:08x}) > 0.5" in names


def test_statistics_inside_the_modules_and_estimators(tmp_path, model):
    frame, y = table()
    x = wrap(model).to_tensor(ROWS)
    found = SoftForest.from_model(model, frame)(x, hard=True).detach()[:, 0]
    np.testing.assert_allclose(found, model.predict(ROWS), atol=1e-4)
    network = DeepTLFRegressor(estimator=wrap(model).estimator, n_networks=1, max_epochs=1)
    network.fit(frame, y).save(tmp_path / "network")
    assert network.n_features_in_ == 4
    np.testing.assert_array_equal(load(tmp_path / "network").predict(ROWS), network.predict(ROWS))


def test_an_encoder_of_a_file_is_refitted_without_its_library(tmp_path, model):
    model.save_model(str(tmp_path / "model"))
    (tmp_path / "pickle").write_bytes(pickle.dumps(TreeDrivenEncoder.from_file(tmp_path / "model")))
    script = (
        "import pickle, sys; sys.modules.update(catboost=None); from sklearn import clone\n"
        "encoder = clone(pickle.load(open(sys.argv[1], 'rb'))).set_params(n_rounds=2).fit(None)\n"
        "assert encoder.apply([['a', 1, 1, 1]]).shape == (1, 2)"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "pickle"], check=True)


def test_a_table_shows_whose_labels_are_whose():
    model, frame = labelled()
    encoder = wrap(model).fit(frame)
    np.testing.assert_array_equal(encoder.apply(frame), wrap(model).apply(frame))
    assert any("Köln" in name for name in encoder.get_feature_names_out())


def test_a_table_takes_labels_from_a_column_that_does_not_own_them():
    rng = np.random.default_rng(0)
    size = pd.Categorical.from_codes(rng.integers(0, 4, 200), ["S", "M", "L", "XL"], ordered=True)
    frame = pd.DataFrame({"size": size, "shop": rng.integers(0, 4, 200)})
    model = lightgbm.LGBMRegressor(n_estimators=1, min_data_per_group=1, verbose=-1)
    model.fit(frame, frame.shop % 2, categorical_feature=["shop"])
    name = wrap(model).fit(frame).get_feature_names_out()[0]
    assert name.startswith("shop") and not set(name) & set("SML")


def test_a_subclass_with_its_own_predict_has_bits_and_no_margin():
    class Highest(RandomForestRegressor):
        def predict(self, X):
            return np.max([tree.predict(X) for tree in self.estimators_], axis=0)

    X, y = plain_table()
    model = Highest(3, max_depth=3).fit(X, y)
    np.testing.assert_array_equal(wrap(model).apply(X), model.apply(X))
    with pytest.raises(ValueError, match="a predict of its own"):
        wrap(model).predict_margin(X)


@pytest.mark.parametrize("kind", [DeepTLFRegressor, HybridRegressor])
def test_a_harmless_new_key_does_not_stop_a_fit(monkeypatch, kind):
    loads, documents = ubjson.loads, []

    def newer(data):
        documents.append(loads(data) | {"novelty": 1})
        for tree in documents[-1]["learner"]["gradient_booster"]["model"]["trees"]:
            tree["novelty"] = 1
        return documents[-1]

    monkeypatch.setattr(ubjson, "loads", newer)
    X, y = plain_table()
    assert np.isfinite(kind(n_networks=1, max_epochs=1).fit(X, y).predict(X)).all()
    assert documents
