import pickle
import uuid

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.metrics import roc_auc_score
from xgboost import XGBClassifier

from deeptlf_kernels import DeepTLFClassifier, HybridClassifier, NeuroTreeClassifier, load
from deeptlf_kernels.estimators.fitting import derived
from deeptlf_kernels.estimators.tables.schema import Schema
from deeptlf_kernels.estimators.tables.words import Words
from deeptlf_runtime.reading.columns import from_objects

from .common import CLASSIFIERS, quick

# A few letters of each script, and what stands between words.
SCRIPTS = {
    "latin": ("abdeéfgilmnoprstu", " "),
    "cyrillic": ("абвгдежзиклмнопр", " "),
    "arabic": ("ابتثجحخدذرزسشص", " "),
    "devanagari": (["का", "कि", "की", "मा", "मि", "मु", "रे", "रो", "ता", "तू"], " "),
    "han": ([chr(0x4E00 + 7 * k) for k in range(300)], ""),
    "thai": ("กขคงจฉชซดตถทนบปผพฟมยรลวสหอ", ""),
}


def reviews(rows=600, script="latin", length=6, seed=0):
    """One word of a text tells its class."""
    letters, between = SCRIPTS[script]
    spelled = np.random.default_rng(7).choice(list(letters), (200, 3))
    words, rng = [*dict.fromkeys(map("".join, spelled))], np.random.default_rng(seed)
    y = rng.integers(2, size=rows)
    chosen = np.c_[3 * y + rng.integers(3, size=rows), rng.integers(6, 150, (rows, length - 1))]
    texts = [between.join(words[k] for k in row) for row in rng.permuted(chosen, axis=1)]
    return pd.DataFrame({"age": rng.normal(size=rows), "review": texts}), y


def kind(cells, text=None, **settings):
    return Schema.fit(pd.DataFrame({"c": cells}), text=text, **settings).columns[0].kind


@pytest.fixture(scope="module")
def model():
    return quick(NeuroTreeClassifier, max_epochs=10).fit(*reviews())


@pytest.mark.parametrize("length", [2, 10])
@pytest.mark.parametrize("script", SCRIPTS)
def test_short_and_long_texts_are_read_in_any_script(script, length):
    model = quick(DeepTLFClassifier).fit(*reviews(600, script, length))
    X, y = reviews(200, script, length, seed=1)
    assert roc_auc_score(y, model.predict_proba(X)[:, 1]) > 0.95


@pytest.mark.parametrize(
    "make",
    [
        lambda k: str(uuid.UUID(int=k * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128)),
        lambda k: f"Customer {k:05}",
        lambda k: f"INV-2024-{k:04}",
        lambda k: f"user{k}@example.com",
        lambda k: f"DE89 {k % 50:04} {k:04}",
        lambda k: f"{['New', 'Old', 'Port', 'Saint'][k % 4]} {'abcdefghijklm'[k % 13]}town",
    ],
)
def test_identifiers_and_labels_are_no_text(make):
    assert kind([make(k) for k in range(500)]) == "category"


def test_saved_models_depend_on_how_words_are_parted():
    text = "Don\u2019t BUY\u2014\uff21\uff11, किताब। 好吃😀!"
    column = from_objects("c", [text, text])
    words = {term for term in Words.fit(0, column).terms if " " not in term}
    assert words == {"don't", "buy", "a1", "किताब", "好", "吃", "😀", "!"}


def test_the_user_has_the_last_word():
    texts = reviews()[0].review
    assert kind(texts) == "text" == kind(["a b", "a c"] * 9, text=["c"])
    for labels in (kind(texts, text=[]), kind(texts, categorical="c"), kind(pd.Categorical(texts))):
        assert labels == "category"
    with pytest.raises(ValueError, match="text_features lists column 'c', which holds no text"):
        kind([1.5, 2], text=[0])
    with pytest.raises(ValueError, match="in categorical_features too"):
        kind(texts, text="c", categorical="c")
    with pytest.raises(ValueError, match="text_features lists 'd'"):
        kind(texts, text=["d"])


@pytest.mark.parametrize("estimator", CLASSIFIERS)
def test_words_do_not_leak_a_target_of_noise(estimator):
    X, y = reviews(1000, length=20)[0], np.random.default_rng(5).integers(2, size=1000)
    model = quick(estimator, n_networks=2, cv=2).fit(X, y)
    assert abs(roc_auc_score(y, model.oof_prediction_[:, 1]) - 0.5) < 0.07


def test_each_of_twenty_classes_gets_a_score():
    X, y = reviews()[0], np.arange(600) % 20
    X["review"] += [f" topic{k}" for k in y]
    scores = quick(NeuroTreeClassifier).fit(X, y).to_tensor(X)[:, -20:].numpy()
    assert len({*zip(y, scores.argmax(1), strict=True)}) == len({*scores.argmax(1)}) == 20


def test_gaps_and_unseen_words_are_read_alike_everywhere(model, tmp_path):
    X = reviews(8, seed=1)[0]
    X.loc[:3, "review"] = [None, " ", "wholly unseen 字 😀", X.review[4].upper()]
    X["age"] = 1.0
    expected = model.predict_proba(X)
    assert_array_equal(expected[[0, 3]], expected[[1, 4]])
    model.save(tmp_path / "model")
    for same in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(same.predict_proba(pl.from_pandas(X[["review", "age"]])), expected)
    assert_array_equal([model.predict_proba(r)[0] for r in X.to_dict("records")], expected)
    assert_array_equal(model.predict_proba(X.assign(review=np.nan)), expected[[0] * 8])
    assert model.predict_proba(X[:0]).shape == (0, 2)


def test_a_text_is_one_column_in_reasons_and_importances(model):
    X = reviews(20, seed=1)[0]
    reasons, margin = model.explain(X[:3], X), np.log(model.predict_proba(X[:3])) @ [-1, 1]
    assert reasons.feature_names == ["age", "review"] and model.feature_importances_[1] > 0.95
    assert_allclose(reasons.values.sum(1) + reasons.base_values, margin, atol=1e-4)


def test_refusals_name_the_way_out(model, tmp_path):
    X, y = reviews()
    with pytest.raises(ValueError, match=r"\['review'\] are read as words.*text_features=\[\]"):
        model.export_onnx(tmp_path / "model.onnx")
    with pytest.raises(ValueError, match="'review' held text at fit"):
        model.predict(X.assign(review=1.5))
    with pytest.raises(ValueError, match="'review' has 1,000,001 characters"):
        model.predict({"age": 1, "review": "a" * 1_000_001})
    with pytest.raises(ValueError, match="monotonic_cst names column 'review'"):
        quick(HybridClassifier, monotonic_cst={"review": 1}).fit(X, y)


def test_a_stream_learns_words_as_a_table_does(tmp_path):
    X, y = reviews()
    X.assign(y=y).to_parquet(tmp_path / "rows.parquet")
    model = quick(DeepTLFClassifier).fit_dataset(tmp_path / "rows.parquet", "y", sample_rows=400)
    assert model.score(*reviews(200, seed=1)) > 0.9


def test_an_ensemble_of_your_own_sees_the_tables_columns_and_the_network_the_words():
    booster = XGBClassifier(n_estimators=2, monotone_constraints=(1, 0))
    model = quick(DeepTLFClassifier, estimator=booster, max_epochs=10).fit(*reviews())
    assert model.score(*reviews(200, seed=1)) > 0.9


def test_without_use_columns_the_default_forest_reads_the_words():
    model = quick(DeepTLFClassifier, use_columns=False, max_epochs=15).fit(*reviews())
    assert model.score(*reviews(200, seed=1)) > 0.9 and model.feature_importances_[1] > 0.9
    model.set_params(estimator=XGBClassifier(n_estimators=2))
    with pytest.warns(UserWarning, match=r"\['review'\] are ignored"):
        model.fit(*reviews())
    with pytest.raises(ValueError, match="use_columns=False: omit text_features"):
        model.set_params(text_features=["review"]).fit(*reviews())


def test_texts_of_one_length_are_no_constant():
    X, y = reviews(100)
    model = quick(NeuroTreeClassifier).fit(X[["review"]], y).partial_fit(X[["review"]], y)
    assert X.review.str.len().nunique() == 1 and "text; derived" in model.summary()


def test_a_checkpoint_knows_the_texts_and_not_how_they_rounded(tmp_path, monkeypatch):
    (X, y), path, svd = reviews(200), tmp_path / "rows.parquet", derived.randomized_svd

    def fit():
        model = quick(NeuroTreeClassifier, max_epochs=1)
        model.fit_dataset(path, "y", eval_set=path, checkpoint_dir=tmp_path / "run")

    X.assign(y=y).to_parquet(path)
    fit()
    monkeypatch.setattr(
        derived, "randomized_svd", lambda *a, **k: [1.00001 * part for part in svd(*a, **k)]
    )
    fit()
    X.assign(y=y, review=np.roll(X.review, 1)).to_parquet(path)  # all of one length
    with pytest.raises(ValueError, match=r"other data \(rows, eval_set\)"):
        fit()
