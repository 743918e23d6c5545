import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from deeptlf_runtime.importers import import_model
from deeptlf_runtime.importers.catboost_features import CONVENTIONS
from tests.runtime.importers import probes
from tests.runtime.importers.probes import assert_agrees, import_file, plain_table, wrap

cb = pytest.importorskip("catboost")
pd = pytest.importorskip("pandas")

SMALL = {"iterations": 3, "depth": 3, "thread_count": 1, "verbose": 0, "allow_writing_files": False}
POLICIES = ["SymmetricTree", "Depthwise", "Lossguide"]


def check(model, X, served=None):
    margin = model.predict(X, prediction_type="RawFormulaVal")
    assert_agrees(served or wrap(model), X, model.calc_leaf_indexes(X), margin)


def check_files(model, folder):
    for suffix in ("json", "cbm"):
        model.save_model(str(folder / f"model.{suffix}"), format=suffix)
        probes.assert_same_ensemble(import_file(folder / f"model.{suffix}"), import_model(model))


@pytest.mark.parametrize("nan_mode", ["Min", "Max"])
@pytest.mark.parametrize("policy", POLICIES)
@probes.examples(6)
@given(table=probes.tables(), n_classes=st.sampled_from([3, 0, 2]))
def test_routes_as_catboost_does(tmp_path_factory, policy, nan_mode, table, n_classes):
    X, y = table
    kind = cb.CatBoostClassifier if n_classes else cb.CatBoostRegressor
    model = kind(grow_policy=policy, nan_mode=nan_mode, min_data_in_leaf=15, **SMALL)
    model.fit(X, probes.classes(y, n_classes) if n_classes else y)
    served = wrap(model)
    for rows in probes.precisions(probes.probe(model, X)):
        check(model, rows, served)
    check(model, scipy.sparse.csr_matrix(X), served)
    check_files(model, tmp_path_factory.mktemp("catboost"))


@pytest.mark.parametrize("policy", POLICIES)
def test_scale_bias_early_stopping_and_rounds(tmp_path, policy):
    X, y = plain_table()
    settings = SMALL | {"iterations": 40, "learning_rate": 1, "grow_policy": policy}
    model = cb.CatBoostRegressor(**settings).fit(X, y, eval_set=plain_table(1))
    model.set_scale_and_bias(2.5, -1.0)
    assert probes.n_trees(import_model(model)) == model.best_iteration_ + 1 < 40
    check(model, X)
    check_files(model, tmp_path)
    check(cb.CatBoostRegressor().load_model(str(tmp_path / "model.json"), format="json"), X)
    assert_agrees(wrap(model, n_rounds=1), X, model.calc_leaf_indexes(X, ntree_end=1))


def test_several_targets_and_depth_zero(tmp_path):
    X, y = plain_table()
    several = cb.CatBoostRegressor(loss_function="MultiRMSE", **SMALL)
    several.fit(X, np.stack([y, 5 - y], axis=1))
    for model in (several, cb.CatBoostRegressor(**SMALL | {"depth": 0}).fit(X, y)):
        check(model, X)
        check_files(model, tmp_path)


def with_city(levels):
    X, y = plain_table()
    city = np.arange(len(X)) % levels
    frame = pd.DataFrame({"a": X[:, 0], "city": [f"c{c}" for c in city], "b": X[:, 1]})
    return frame, y + 9 * (city == 1)


def test_columns_match_by_name_and_unused_categories_are_skipped(tmp_path):
    frame, y = with_city(3)
    model = cb.CatBoostRegressor(cat_features=["city"], ignored_features=["city"], **SMALL)
    model.fit(frame, y)
    check(model, frame)
    check(model, frame.to_numpy())
    check_files(model, tmp_path)
    shuffled = frame[["b", "city", "a"]].assign(extra=1.0)
    assert_agrees(wrap(model), shuffled, model.calc_leaf_indexes(frame), model.predict(shuffled))


def test_numbers_as_text_with_catboost_words_for_gaps():
    X, y = plain_table()
    words = [*CONVENTIONS.gap_words, "nan", "NAN", "-NaN"]
    frame = pd.DataFrame({"a": X[:, 0].round(2).astype(str).astype(object), "b": X[:, 1]})
    frame.loc[: len(words) - 1, "a"] = words
    check(cb.CatBoostRegressor(**SMALL).fit(frame, y + 9 * frame.a.isin(words)), frame)


def test_large_integers():
    X = np.repeat([[2**60], [2**60 + 2**37]], 5, axis=0)
    model = cb.CatBoostRegressor(**SMALL).fit(X, np.arange(10) // 5)
    rows = 2**60 + 2**36 + np.arange(-1, 2)[:, None]
    check(model, rows)
    check(model, pd.DataFrame(rows))


@pytest.mark.parametrize("names", [[2, 0, 1], [0, 1, 2], ["a", "", "c"], [("a", 1), "1", 0.5]])
def test_any_names_match_in_any_order(names):
    X, y = plain_table()
    frame = pd.DataFrame(X, columns=pd.Index(names, dtype=object, tupleize_cols=False))
    model = cb.CatBoostRegressor(**SMALL).fit(frame, y)
    check(model, frame)
    if "" not in names:
        check(model, frame.iloc[:, ::-1])
    with pytest.raises(ValueError, match=r"lacks columns|not in its place"):
        wrap(model).predict_leaves(frame.set_axis(list("xyz"), axis=1))


@pytest.mark.parametrize("used", [[0, 1], [1, 3], [2, 4]])
def test_model_without_its_unused_features(tmp_path, used):
    X = np.random.default_rng(0).normal(size=(100, 5))
    for table in (X, pd.DataFrame(X, columns=list("abcde"))):
        model = cb.CatBoostRegressor(ignored_features=sorted({*range(5)} - {*used}), **SMALL)
        model.fit(table, X[:, used].sum(axis=1)).drop_unused_features()
        check(model, table[:, : used[-1] + 1] if table is X else table)
        check_files(model, tmp_path)
    check(model, table.iloc[:, used[::-1]])


@pytest.mark.parametrize("declared", [{"classes_count": 6}, {"class_names": [4, 3, 2, 0]}])
def test_declared_class_that_no_row_has(tmp_path, declared):
    X, y = plain_table()
    model = cb.CatBoostClassifier(**SMALL, **declared).fit(X, 2 * probes.classes(y, 3))
    check(model, X)
    check_files(model, tmp_path)
    assert wrap(model).classes_.tolist() == model.classes_.tolist()
    np.testing.assert_allclose(wrap(model).predict(X), model.predict_proba(X), atol=1e-12)


def test_text_splits_are_refused():
    frame, y = with_city(3)
    frame["city"] += " or so"
    model = cb.CatBoostClassifier(text_features=["city"], **SMALL).fit(frame, y > 5)
    with pytest.raises(ValueError, match="text or embedding splits"):
        import_model(model)


def test_unfitted():
    with pytest.raises(ValueError, match="CatBoostRegressor is not fitted"):
        import_model(cb.CatBoostRegressor())
