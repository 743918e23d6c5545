import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st
from sklearn import clone, ensemble, tree
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression
from sklearn.pipeline import make_pipeline

from deeptlf_runtime import TreeModel
from deeptlf_runtime.importers import import_model, sklearn
from tests.runtime.importers import probes
from tests.runtime.importers.probes import assert_agrees, plain_table, wrap

pd = pytest.importorskip("pandas")

FEW = {"n_estimators": 3, "max_depth": 4, "random_state": 0}
MODELS = [
    tree.DecisionTreeRegressor(max_depth=6, random_state=0),
    tree.DecisionTreeClassifier(max_leaf_nodes=12, random_state=0),
    tree.ExtraTreeClassifier(ccp_alpha=0.01, random_state=0),
    ensemble.RandomForestRegressor(**FEW),
    ensemble.RandomForestClassifier(**FEW),
    ensemble.ExtraTreesRegressor(**FEW),
    ensemble.ExtraTreesClassifier(**FEW),
    ensemble.GradientBoostingRegressor(loss="huber", **FEW),
    ensemble.GradientBoostingClassifier(**FEW),
]


def check(model, X, served=None):
    raw = next(m for m in ("decision_function", "predict_proba", "predict") if hasattr(model, m))
    assert_agrees(served or wrap(model), X, model.apply(X), getattr(model, raw)(X))


@pytest.mark.filterwarnings("ignore:.*encountered in reduce")
@pytest.mark.parametrize("model", MODELS, ids=lambda model: type(model).__name__)
@probes.examples(5)
@given(data=st.data(), n_classes=st.sampled_from([3, 2]))
def test_routes_as_scikit_learn_does(model, data, n_classes):
    gaps = not hasattr(model, "learning_rate")
    X, y = data.draw(probes.tables(gaps=gaps))
    model.fit(X, probes.classes(y, n_classes) if hasattr(model, "predict_proba") else y)
    served = wrap(model)
    for rows in probes.precisions(probes.probe(model, X, nan=gaps, infinite=False)):
        check(model, rows, served)
    check(model, scipy.sparse.csr_matrix(np.nan_to_num(X)), served)


def test_input_that_scikit_learn_refuses_is_refused():
    X, y = plain_table()
    forest = wrap(ensemble.RandomForestRegressor(**FEW).fit(X, y))
    boosting = wrap(ensemble.GradientBoostingRegressor(**FEW).fit(X, y))
    for served, value, container, cause in [
        (forest, np.inf, np.array, "infinity"),
        (forest, 1e39, np.array, "too large"),
        (forest, np.nan, scipy.sparse.csr_matrix, "NaN"),
        (boosting, np.nan, np.array, "NaN"),
    ]:
        with pytest.raises(ValueError, match=f"column 1 .*{cause}"):
            served.predict_leaves(container([[0, value, 0]]))


def test_several_targets():
    X, y = plain_table()
    check(ensemble.RandomForestRegressor(**FEW).fit(X, np.stack([y, -y], axis=1)), X)
    labels = np.stack([probes.classes(y, 2), probes.classes(X[:, 1], 3)], axis=1)
    model = ensemble.RandomForestClassifier(**FEW).fit(X, labels)
    for ours, theirs in zip(wrap(model).predict(X), model.predict_proba(X), strict=True):
        np.testing.assert_allclose(ours, theirs)


def test_rounds_and_first_guesses():
    X, y = plain_table()
    model = ensemble.GradientBoostingRegressor(init="zero", **FEW).fit(X, y)
    staged = list(model.staged_predict(X))
    assert_agrees(wrap(model, n_rounds=2), X, model.apply(X)[:, :2], staged[1])
    forest = ensemble.RandomForestRegressor(**FEW).fit(X, y)
    first = forest.estimators_[0]
    assert_agrees(wrap(FrozenEstimator(forest), n_rounds=1), X, first.apply(X), first.predict(X))
    for model, cause in [
        (ensemble.GradientBoostingRegressor(init=LinearRegression(), **FEW), "LinearRegression"),
        (ensemble.RandomTreesEmbedding(**FEW), "no prediction"),
    ]:
        served = wrap(model.fit(X, y))
        assert_agrees(served, X, model.apply(X))
        with pytest.raises(ValueError, match=cause):
            TreeModel.from_model(model)


def test_frames_give_their_values():
    X, y = plain_table()
    frame = pd.DataFrame({"a": X[:, 0], "b": X[:, 1] > 0, "c": (X[:, 2] * 9).astype(int)})
    model = ensemble.RandomForestRegressor(**FEW).fit(frame, y)
    frame = frame.convert_dtypes().mask(abs(X) > 1.5)
    check(model, frame)
    assert_agrees(wrap(model), frame.astype({"c": "category"}), model.apply(frame))


needs_categories = pytest.mark.skipif(
    "categorical_features" not in MODELS[0].get_params(), reason="trees have them from 1.10 on"
)


@needs_categories
@pytest.mark.filterwarnings("ignore:.*encountered in")
@pytest.mark.parametrize("model", MODELS[:7], ids=lambda model: type(model).__name__)
@probes.examples(4)
@given(data=st.data(), step=st.sampled_from([1, 0.1, -(2**24) - 1]))
def test_categorical_trees(model, data, step):
    X, y = data.draw(probes.tables(categories=True))
    X[:, 1] *= step
    model = clone(model).set_params(categorical_features=[1])
    model.fit(X, probes.classes(y, 2) if hasattr(model, "predict_proba") else y)
    for rows in probes.precisions(probes.probe(model, X, infinite=False)):
        check(model, rows)


@needs_categories
@pytest.mark.parametrize(
    ("kind", "n_labels"), [(ensemble.RandomForestRegressor, 9), (ensemble.ExtraTreesRegressor, 300)]
)
def test_categorical_forest_on_text(kind, n_labels):
    rng = np.random.default_rng(0)
    names = np.array([None, np.nan, *(f"é{k}" for k in range(n_labels + 3))], object)
    code = rng.integers(len(names), size=2000)
    frame = pd.DataFrame({"a": rng.normal(size=2000), "city": pd.Series(names[code], dtype=object)})
    seen = code < n_labels + 2
    model = kind(categorical_features=["city"], **FEW).fit(frame[seen], (code % 3 + frame.a)[seen])
    check(model, frame)
    assert len(import_model(model).trees.category_node)


@needs_categories
@pytest.mark.parametrize("kind", [ensemble.BaggingClassifier, ensemble.AdaBoostClassifier])
def test_members_with_their_own_categories(kind):
    rng = np.random.default_rng(0)
    X = rng.integers(12, size=(150, 3)) * [1, 2, 3.0]
    member = tree.DecisionTreeClassifier(max_depth=3, categorical_features=[0])
    draws = {"max_features": 2} if kind is ensemble.BaggingClassifier else {}
    model = kind(member, n_estimators=5, random_state=0, **draws).fit(X, X.sum(axis=1) % 4 < 2)
    rows = rng.integers(36, size=(300, 3))
    expected = model.predict_proba(rows)[:, slice(None) if draws else 1]
    np.testing.assert_allclose(wrap(model).predict(rows), expected)


@needs_categories
def test_too_many_labels_for_their_splits(monkeypatch):
    X = np.arange(200.0)[:, None] % 50
    model = tree.ExtraTreeRegressor(categorical_features=[0]).fit(X, X[:, 0])
    monkeypatch.setattr(sklearn, "MAX_LABEL_TESTS", 2000)
    with pytest.raises(ValueError, match="come to 2,450"):
        import_model(model)


def check_histogram(model, X, served=None):
    """There is no `apply`, so each tree is made to predict its node numbers."""
    margin = getattr(model, "decision_function", model.predict)(X)
    prepared = model._preprocess_X(X, reset=False)
    known, positions = model._bin_mapper.make_known_categories_bitsets()
    leaves = []
    for predictor in (p for predictors in model._predictors for p in predictors):
        nodes = predictor.nodes.copy()
        nodes["value"] = np.arange(len(nodes))
        bitsets = predictor.binned_left_cat_bitsets, predictor.raw_left_cat_bitsets
        leaves.append(type(predictor)(nodes, *bitsets).predict(prepared, known, positions, 1))
    assert_agrees(served or wrap(model), X, np.stack(leaves, axis=1), margin)


def histogram(n_classes=0, **settings):
    kind = "Classifier" if n_classes else "Regressor"
    settings |= {"max_iter": 3, "max_leaf_nodes": 7, "min_samples_leaf": 2}
    return getattr(ensemble, f"HistGradientBoosting{kind}")(**settings)


@pytest.mark.filterwarnings("ignore:.*encountered in")
@pytest.mark.parametrize("relabel", [None, (1, 0), (0.5, -2), (0.1, 0)])
@probes.examples(6)
@given(data=st.data(), n_classes=st.sampled_from([3, 0, 2]))
def test_routes_as_histogram_boosting_does(relabel, data, n_classes):
    X, y = data.draw(probes.tables(categories=bool(relabel)))
    if relabel:
        X[:, 1] = X[:, 1] * relabel[0] + relabel[1]
    model = histogram(n_classes, categorical_features=[1] if relabel else None)
    model.fit(X, probes.classes(y, n_classes) if n_classes else y)
    served = wrap(model)
    rows = probes.probe(model, X)
    if relabel:  # scikit-learn's label served refuses infinity
        rows = rows[~(abs(rows[:, 1]) > 3.4e38)]
    for rounded in probes.precisions(rows):
        check_histogram(model, rounded, served)


@pytest.mark.parametrize(
    ("seen", "unseen"),
    [
        (["Ulm", "Köln", "Bern", np.nan], "Paris"),
        (["Ulm", None, "Bern", np.nan], "Paris"),
        ([30, 10, -5, 7], 8),
        ([2**60, 2**60 + 1, 5, 7], 2**60 + 2),
        ([b"Ulm", b"Bonn", b"Bern", b"Kiel"], b"Paris"),
        (list(pd.interval_range(0, 4)), pd.Interval(8, 9)),
    ],
)
def test_histogram_labels(seen, unseen):
    X, y = plain_table()
    index = np.arange(len(X))

    def frame(labels):
        dtype = object if isinstance(unseen, str) else "category"
        city = pd.Series([labels[i % len(labels)] for i in index], dtype=dtype)
        return pd.DataFrame({"size": X[:, 0], "city": city})

    model = histogram(categorical_features=["city"]).fit(frame(seen), y + 5 * (index % 4 == 1))
    check_histogram(model, frame([unseen, *seen[::-1]]))


def test_histogram_labels_in_polars_and_object_arrays():
    pl = pytest.importorskip("polars")
    X, y = plain_table()
    table = pl.DataFrame({"size": X[:, 0], "city": ["Ulm", None, "Bern"] * 40})
    y = y + 5 * (np.arange(len(y)) % 3 == 1)
    categorical = table.cast({"city": pl.Categorical})
    check_histogram(histogram().fit(categorical, y), categorical)
    model = histogram(categorical_features=[1]).fit(table.to_numpy(), y)
    check_histogram(model, table.to_numpy())
    with pytest.raises(ValueError, match=r"column 1 holds .* labels are text"):
        wrap(model).predict_leaves(X[:, :2])
    with pytest.raises(TypeError, match="sparse"):
        wrap(model).predict_leaves(scipy.sparse.csr_matrix(X[:, :2]))


def test_histogram_margin_is_on_the_link_scale():
    X, y = plain_table()
    model = histogram(loss="poisson", early_stopping=True).fit(X, np.exp(y))
    np.testing.assert_allclose(np.exp(wrap(model).predict_margin(X)[:, 0]), model.predict(X))


@pytest.mark.parametrize("model", [*MODELS[::4], histogram()], ids=lambda m: type(m).__name__)
def test_unfitted(model):
    with pytest.raises(ValueError, match="not fitted"):
        import_model(type(model)())


def test_unknown_types():
    X, y = plain_table()
    for model, cause in [
        (LinearRegression().fit(X, y), "type LinearRegression"),
        (ensemble.IsolationForest(n_estimators=1).fit(X), "type IsolationForest"),
        (make_pipeline(tree.DecisionTreeRegressor()).fit(X, y), r"pipeline\[-1\]"),
        ("model.json", "from_file"),
        (None, "type NoneType"),
    ]:
        with pytest.raises(TypeError, match=cause):
            import_model(model)


@pytest.mark.parametrize("n_classes", [0, 2, 40])
def test_bagging(n_classes):
    X, y = plain_table()
    X[::5, 1] = np.nan
    kind = ensemble.BaggingClassifier if n_classes else ensemble.BaggingRegressor
    model = kind(max_features=2, bootstrap_features=True, max_samples=30, random_state=0)
    model.fit(X, 3 * probes.classes(y, n_classes) if n_classes else y)
    rows = probes.probe(model, X, infinite=False)
    members = zip(model.estimators_, model.estimators_features_, strict=True)
    leaves = np.transpose([member.apply(rows[:, columns]) for member, columns in members])
    assert_agrees(wrap(model), rows, leaves, getattr(model, "predict_proba", model.predict)(rows))


def test_bag_of_trees_that_lack_classes():
    class Unweighted(tree.DecisionTreeClassifier):
        def fit(self, X, y):
            return super().fit(X, y)

    X, y = plain_table()
    model = ensemble.BaggingClassifier(Unweighted(), max_samples=9, random_state=0)
    model.fit(X, probes.classes(y, 12))
    np.testing.assert_allclose(wrap(model).predict_margin(X), model.predict_proba(X))
    with pytest.raises(TypeError, match="BaggingRegressor of LinearRegression"):
        wrap(ensemble.BaggingRegressor(LinearRegression()).fit(X, y))


@pytest.mark.parametrize("n_classes", [1, 2, 4])
@pytest.mark.parametrize("depth", [2, None])
def test_adaboost(n_classes, depth):
    X, y = plain_table()
    member = tree.DecisionTreeClassifier(max_depth=depth)
    model = ensemble.AdaBoostClassifier(member, n_estimators=5, random_state=0)
    model.fit(X, probes.classes(y, n_classes))
    rows = plain_table(1)[0]
    leaves = np.transpose([member.apply(rows) for member in model.estimators_])
    assert_agrees(wrap(model), rows, leaves, model.decision_function(rows))
    if n_classes > 1:
        first = next(model.staged_decision_function(rows))
        assert_agrees(wrap(model, n_rounds=1), rows, leaves[:, :1], first)


def test_adaboost_regressor_has_bits_and_no_margin():
    X, y = plain_table()
    model = ensemble.AdaBoostRegressor(n_estimators=3, random_state=0).fit(X, y)
    assert_agrees(wrap(model), X, np.transpose([m.apply(X) for m in model.estimators_]))
    with pytest.raises(ValueError, match="weighted median"):
        TreeModel.from_model(model)


def test_tree_pruned_by_hand():
    X, y = plain_table()
    model = tree.DecisionTreeRegressor(max_depth=4).fit(X, y)
    model.tree_.children_left[1] = model.tree_.children_right[1] = -1
    check(model, X)


@needs_categories
def test_input_that_a_categorical_tree_refuses_is_refused():
    X = np.arange(40.0).reshape(20, 2) % 3
    served = wrap(tree.DecisionTreeRegressor(categorical_features=[0]).fit(X, X[:, 0]))
    with pytest.raises(TypeError, match="sparse"):
        served.predict(scipy.sparse.csr_matrix(X))
    with pytest.raises(ValueError, match="infinity"):
        served.predict([[0, np.inf]])
