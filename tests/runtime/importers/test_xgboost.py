import json

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from deeptlf_kernels import Forest, TreeDrivenEncoder
from deeptlf_runtime.importers import import_file, import_model
from tests.runtime.importers import probes
from tests.runtime.importers.probes import assert_agrees, plain_table, wrap

xgb = pytest.importorskip("xgboost")
pd = pytest.importorskip("pandas")

VERSION = tuple(int(part) for part in xgb.__version__.split(".")[:2])
needs_labels = pytest.mark.skipif(VERSION < (3, 1), reason="XGBoost stores labels from 3.1 on")
SMALL = {"n_estimators": 3, "max_depth": 3, "n_jobs": 1}


def check(model, X, encoder=None):
    encoder = encoder or wrap(model)
    assert_agrees(encoder, X, model.apply(X), model.predict(X, output_margin=True))


def check_booster(booster, X, encoder=None, missing=np.nan, **options):
    data = xgb.DMatrix(X, missing=missing, enable_categorical=True)
    leaves = booster.predict(data, pred_leaf=True, **options)
    margin = booster.predict(data, output_margin=True, **options)
    assert_agrees(encoder or wrap(booster), X, leaves, margin)


VARIANTS = {
    "hist": {},
    "exact": {"tree_method": "exact"},
    "pruned": {"tree_method": "exact", "gamma": 6.0, "max_depth": 5},
    "lossguide": {"grow_policy": "lossguide", "max_leaves": 7, "max_depth": 0},
    "dart": {"booster": "dart", "rate_drop": 0.5, "one_drop": True},
    "parallel": {"num_parallel_tree": 2, "subsample": 0.7},
    "vector": {"multi_strategy": "multi_output_tree"},
    "sentinel": {"missing": -999.0},
    "zero is missing": {"missing": 0.0},
    "rounded sentinel": {"missing": 0.1},
    "partition": {"enable_categorical": True, "max_cat_to_onehot": 1},
    "one-hot": {"enable_categorical": True, "max_cat_to_onehot": 64},
}
if VERSION >= (3, 4):
    VARIANTS["categorical vector"] = VARIANTS["vector"] | VARIANTS["partition"]
    VARIANTS["dropout vector"] = VARIANTS["vector"] | {"rate_drop": 0.5, "one_drop": True}


@pytest.mark.filterwarnings("ignore:.*dart")
@pytest.mark.parametrize("variant", VARIANTS)
@probes.examples(5)
@given(data=st.data(), n_classes=st.sampled_from([3, 0, 2]))
def test_routes_as_xgboost_does(variant, data, n_classes):
    settings = SMALL | VARIANTS[variant]
    X, y = data.draw(probes.tables(categories="enable_categorical" in settings))
    if "enable_categorical" in settings:
        settings["feature_types"] = ["q", "c"] + ["q"] * (X.shape[1] - 2)
    model = (xgb.XGBClassifier if n_classes else xgb.XGBRegressor)(**settings)
    model.fit(X, probes.classes(y, n_classes) if n_classes else y)
    encoder = wrap(model)
    for rows in probes.precisions(probes.probe(encoder, X, infinite=False)):
        check(model, rows, encoder)
    rows = probes.probe(encoder, X)
    margin = model.predict(rows, output_margin=True)
    np.testing.assert_allclose(encoder.predict_margin(rows), margin, atol=1e-5)


OBJECTIVES = [
    *("reg:squarederror", "reg:squaredlogerror", "reg:logistic", "reg:pseudohubererror"),
    *("reg:absoluteerror", "reg:quantileerror", "reg:gamma", "reg:tweedie", "count:poisson"),
    *("binary:logistic", "binary:logitraw", "binary:hinge", "survival:cox", "survival:aft"),
    *("multi:softmax", "multi:softprob", "rank:pairwise", "rank:ndcg", "rank:map"),
    *(["reg:expectileerror"] if VERSION >= (3, 4) else []),
]


@pytest.mark.parametrize("base_score", [None, 0.3, 1e-7])
@pytest.mark.parametrize("objective", OBJECTIVES)
def test_margin_of_each_objective(objective, base_score):
    X, y = plain_table()
    family, name = objective.split(":")
    label = y > 0.5 if family in ("binary", "rank") or name == "logistic" else np.exp(y / 3)
    params = {"objective": objective, "max_depth": 2, "nthread": 1}
    params |= {} if base_score is None else {"base_score": base_score}
    if family == "multi":
        label, params["num_class"] = np.digitize(y, [-1, 0]), 3
    if name in ("quantileerror", "expectileerror"):
        params[name.replace("error", "_alpha")] = [0.2, 0.7]
    data = xgb.DMatrix(X, label, label_lower_bound=label, label_upper_bound=label)
    check_booster(xgb.train(params, data, 2), X)


def test_custom_objective_and_several_targets():
    X, y = plain_table()
    model = xgb.XGBRegressor(objective=lambda t, p: (p - t, np.ones_like(p)), **SMALL)
    check(model.fit(X, y), X)
    check(xgb.XGBRegressor(**SMALL).fit(X, np.stack([y, 5 - y], axis=1)), X)
    check(xgb.XGBRFClassifier(**SMALL).fit(X, probes.classes(y, 3)), X)


def test_unknown_objective_still_routes(tmp_path):
    X, y = plain_table()
    booster = xgb.XGBRegressor(**SMALL).fit(X, y).get_booster()
    path = tmp_path / "model.json"
    path.write_bytes(booster.save_raw("json").replace(b"reg:squarederror", b"reg:future"))
    ensemble = import_file(path)
    probes.assert_same_forest(ensemble.forest, Forest.from_model(booster))
    with pytest.raises(ValueError, match="reg:future"):
        ensemble.require_margin()


def test_early_stopping_follows_each_predict(tmp_path):
    (X, y), held_out = plain_table(), plain_table(1)
    model = xgb.XGBRegressor(n_estimators=50, learning_rate=1, early_stopping_rounds=3, n_jobs=1)
    booster = model.fit(X, y, eval_set=[held_out], verbose=False).get_booster()
    best = model.best_iteration + 1
    check(model, X)
    check_booster(booster, X)
    check_booster(booster, X, wrap(model, n_rounds=best + 1), iteration_range=(0, best + 1))
    booster.save_model(tmp_path / "model.ubj")
    assert Forest.from_file(tmp_path / "model.ubj").n_trees == best
    assert Forest.from_model(booster).n_trees == best + 3
    with pytest.raises(ValueError, match=f"n_rounds must be from 1 to {best + 3}"):
        Forest.from_model(model, n_rounds=best + 4)


@pytest.mark.filterwarnings("ignore:.*(dart|updater)")
@pytest.mark.parametrize("suffix", ["json", "ubj"])
@pytest.mark.parametrize("variant", ["hist", "pruned", "dart", "vector", "partition"])
def test_files_hold_the_same_model(tmp_path, variant, suffix):
    X, y = plain_table()
    frame = pd.DataFrame(X, columns=["a", "b c", "é"])
    if variant == "partition":
        frame["a"] = pd.cut(X[:, 0], 6, labels=list("uvwxyz"), ordered=False)
    model = xgb.XGBClassifier(**SMALL | VARIANTS[variant]).fit(frame, probes.classes(y, 3))
    model.get_booster().save_model(tmp_path / f"model.{suffix}")
    probes.assert_same_ensemble(import_file(tmp_path / f"model.{suffix}"), import_model(model))


@pytest.mark.parametrize("threshold", [0.1, np.uint32(0x15AE43FD).view(np.float32)])
def test_json_decimals_are_the_float32_they_were(tmp_path, threshold):
    X = np.repeat(np.array([[-1], [threshold]], dtype=np.float32), 5, axis=0)
    booster = xgb.train({"max_depth": 1}, xgb.DMatrix(X, X > 0), 1)
    booster.save_model(tmp_path / "model.json")
    assert Forest.from_file(tmp_path / "model.json").threshold.item() == np.float32(threshold)


@pytest.mark.filterwarnings("ignore:.*updater")
def test_trees_pruned_after_training():
    X, y = plain_table()
    data = xgb.DMatrix(X, y)
    update = {"process_type": "update", "updater": "prune", "gamma": 5}
    booster = xgb.train(update, data, 3, xgb_model=xgb.train({}, data, 3))
    assert b"2147483647,2147483647" in booster.save_raw("json")
    check_booster(booster, X)


def test_trees_without_a_split():
    X, y = plain_table()
    model = xgb.XGBRegressor(gamma=1e9, **SMALL).fit(X, y)
    assert wrap(model).transform(X).shape == (len(X), 0)
    check(model, X)


def test_missing_can_be_given_for_a_booster():
    X, y = plain_table()
    X[y > 0.5, 1] = -999
    booster = xgb.train({}, xgb.DMatrix(X, y, missing=-999), 2)
    check_booster(booster, X, wrap(booster, missing=-999), missing=-999)
    assert (wrap(booster).apply(X) != wrap(booster, missing=-999).apply(X)).any()


@pytest.mark.parametrize("container", [scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_absent_is_missing_and_a_stored_zero_is_not(container):
    X, y = plain_table()
    sparse = container(np.where(abs(X) > 0.5, X, 0))
    sparse.data[::4] = 0
    model = xgb.XGBRegressor(**SMALL).fit(sparse, y + 9 * (abs(X[:, 0]) <= 0.5))
    check(model, sparse)
    assert (wrap(model).apply(sparse) != wrap(model).apply(sparse.toarray())).any()


def test_integers_are_rounded_once():
    # Through float64 this is a tie that rounds down to 2^60; directly it rounds up.
    tricky = 2**60 + 2**36 + 1
    X = np.repeat([[2**60], [2**60 + 2**37]], 5, axis=0)
    model = xgb.XGBRegressor(n_estimators=1).fit(X, np.arange(10) // 5)
    rows = np.array([[tricky], [tricky - 2]])
    check(model, rows)
    for frame in (pd.DataFrame(rows), pd.DataFrame({0: [tricky, tricky - 2, None]}, dtype="Int64")):
        assert wrap(model).transform(frame)[:2, 0].tolist() == [1, 0]


def labelled(labels):
    X, y = plain_table()
    codes = np.arange(len(X)) % len(labels)
    frame = pd.DataFrame({"size": X[:, 0], "city": pd.Categorical.from_codes(codes, labels)})
    frame.loc[::7, "city"] = np.nan
    model = xgb.XGBRegressor(enable_categorical=True, **SMALL)
    return model.fit(frame, y + 9 * (codes == 1)), frame


def reordered(frame):
    # From a list, because XGBoost 3.2 ignores the stride of a reversed index.
    order = list(frame.city.cat.categories)[::-1]
    return frame.assign(city=frame.city.cat.reorder_categories(order))


@pytest.mark.filterwarnings("ignore:the model stores no labels")
@pytest.mark.parametrize("labels", [["Rome", "Oslo", "Bern", "Lima"], [30, 10, -5, 2**40]])
def test_labels_are_read_as_this_version_reads_them(labels):
    model, frame = labelled(labels)
    for rows in (frame, reordered(frame)):
        check_booster(model.get_booster(), rows, wrap(model))
        check_booster(model.get_booster()[:2], rows)


@needs_labels
def test_unseen_labels_are_refused_and_text_is_recoded():
    model, frame = labelled(["Rome", "Oslo", "Bern"])
    encoder = wrap(model)
    for same in (
        frame.astype({"city": object}),
        frame.assign(city=frame.city.cat.add_categories("X")),
    ):
        np.testing.assert_array_equal(encoder.apply(same), model.apply(frame))
    with pytest.raises(ValueError, match=r"'city' has labels .*Paris"):
        encoder.transform(frame.assign(city=frame.city.cat.rename_categories({"Rome": "Paris"})))
    with pytest.raises(ValueError, match="'size' held numbers"):
        encoder.transform(frame.astype({"size": "category"}))


@needs_labels
def test_numbers_that_could_be_labels_or_codes_are_refused():
    model, frame = labelled([2, 1, 5])
    with pytest.raises(ValueError, match="its labels or its codes"):
        wrap(model).transform(frame.astype({"city": float}))


def test_codes_without_stored_labels_warn():
    _, frame = labelled(["Rome", "Oslo", "Bern"])
    frame = frame.dropna()
    model = xgb.XGBRegressor(enable_categorical=True, feature_types=["q", "c"], **SMALL)
    model.fit(np.stack([frame["size"], frame.city.cat.codes], axis=1), frame.city == "Oslo")
    with pytest.warns(UserWarning, match="stores no labels"):
        check_booster(model.get_booster(), frame, wrap(model))


@needs_labels
@pytest.mark.parametrize("labels", [["éa", "b", "a"], ["aé", "b", "c"], ["Köln", "Mainz", "Ulm"]])
def test_non_ascii_labels_are_right_or_refused(labels):
    model, frame = labelled(labels)
    encoder = wrap(model)
    codes = frame.assign(city=frame.city.cat.codes.replace(-1, np.nan))
    data = xgb.DMatrix(codes.to_numpy(), feature_names=list(frame))
    leaves = model.get_booster().predict(data, pred_leaf=True)
    np.testing.assert_array_equal(encoder.apply(codes), leaves)
    if VERSION >= (3, 4):
        check(model, reordered(frame))
        return
    assert "city in (1)" in encoder.get_feature_names_out()[0]
    second = frame[frame.city == labels[1]]
    for rows in (reordered(frame), second.astype({"city": object})):
        with pytest.raises(ValueError, match="non-ASCII"):
            encoder.transform(rows)
    with pytest.warns(UserWarning, match="cut short"):
        np.testing.assert_array_equal(encoder.apply(frame), leaves)
        encoder.fit(frame)
    np.testing.assert_array_equal(encoder.apply(reordered(frame)), leaves)
    assert f"city in ({labels[1]})" in encoder.get_feature_names_out()[0]


@pytest.mark.skipif(not (3, 1) <= VERSION < (3, 4), reason="only these cut labels short")
def test_labels_that_xgboost_merges_are_refused():
    model, frame = labelled(["éé", "aa", "b", "c"])
    with pytest.raises(ValueError, match="non-ASCII"):
        wrap(model).transform(frame)


@needs_labels
def test_polars():
    pl = pytest.importorskip("polars")
    _, frame = labelled(["Rome", "Köln", "Bern"])
    frame = frame.dropna()
    table = pl.DataFrame({"size": frame["size"].tolist(), "city": frame.city.tolist()})
    table = table.cast({"city": pl.Enum(["Rome", "Köln", "Bern"])})
    model = xgb.XGBRegressor(enable_categorical=True, **SMALL).fit(table, frame.city == "Bern")
    check(model, table)
    check(model, table.cast({"city": pl.String}).cast({"city": pl.Enum(["Bern", "Rome", "Köln"])}))


def test_files_from_before_round_limits(tmp_path):
    X, y = plain_table()
    model = xgb.XGBClassifier(num_parallel_tree=2, **SMALL).fit(X, probes.classes(y, 3))
    document = json.loads(model.get_booster().save_raw("json"))
    del document["learner"]["gradient_booster"]["model"]["iteration_indptr"]
    (tmp_path / "old.json").write_text(json.dumps(document))
    old = import_file(tmp_path / "old.json", n_rounds=2)
    probes.assert_same_ensemble(old, import_model(model, n_rounds=2))
    del document["learner"]["gradient_booster"]["model"]["gbtree_model_param"]["num_parallel_tree"]
    document["learner"]["attributes"] = {"best_iteration": "2", "best_ntree_limit": "6"}
    (tmp_path / "old.json").write_text(json.dumps(document))
    probes.assert_same_ensemble(import_file(tmp_path / "old.json"), import_model(model))


@pytest.mark.filterwarnings("ignore:.*gblinear")
def test_models_without_trees():
    X, y = plain_table()
    for model in (xgb.XGBRegressor(), xgb.Booster()):
        with pytest.raises(ValueError, match="not fitted"):
            Forest.from_model(model)
    with pytest.raises(ValueError, match=r"no trees.*gblinear"):
        Forest.from_model(xgb.XGBRegressor(booster="gblinear", n_estimators=1).fit(X, y))
    with pytest.raises(ValueError, match="no trees"):
        Forest.from_model(xgb.train({}, xgb.DMatrix(X, y), 0))


def test_files_from_version_one(tmp_path):
    X, y = plain_table()
    booster = xgb.train({"tree_method": "exact", "gamma": 5, "nthread": 1}, xgb.DMatrix(X, y), 3)
    document = json.loads(booster.save_raw("json"))
    trees = document["learner"]["gradient_booster"]["model"]["trees"]
    assert sum(int(tree["tree_param"].pop("num_deleted")) for tree in trees)
    for tree in trees:
        tree["default_left"] = list(map(bool, tree["default_left"]))
        for key in [key for key in tree if key.startswith(("categories", "split_type"))]:
            del tree[key]
    (tmp_path / "old.json").write_text(json.dumps(document))
    check_booster(booster, X, TreeDrivenEncoder.from_file(tmp_path / "old.json"))


@pytest.mark.filterwarnings("error")
def test_stale_best_iteration_in_a_file_is_reported(tmp_path):
    X, y = plain_table()
    data, path = xgb.DMatrix(X, y), tmp_path / "model.ubj"
    stop = {"evals": [(xgb.DMatrix(X, -y), "other")], "early_stopping_rounds": 1}
    booster = xgb.train({"nthread": 1}, data, 9, verbose_eval=False, **stop)
    booster.save_model(path)
    assert Forest.from_file(path).n_trees == 1
    xgb.train({"nthread": 1}, data, 8, xgb_model=booster).save_model(path)
    with pytest.warns(UserWarning, match="only 1 of the file's 10 rounds"):
        assert Forest.from_file(path).n_trees == 1
    assert [Forest.from_file(path, n_rounds=n).n_trees for n in (1, 10)] == [1, 10]
    booster.best_iteration = 99
    booster.save_model(path)
    assert Forest.from_file(path).n_trees == 2


@needs_labels
@pytest.mark.parametrize(("kind", "label"), [(12, 2**16 - 1), (14, 2**32 - 1), (13, -1)])
def test_unsigned_labels_stored_as_signed(tmp_path, kind, label):
    model, frame = labelled([5, -1, 7])
    document = json.loads(model.get_booster().save_raw("json"))
    document["learner"]["gradient_booster"]["model"]["cats"]["enc"][1]["type"] = kind
    (tmp_path / "model").write_text(json.dumps(document))
    renamed = frame.assign(city=frame.city.cat.rename_categories([5, label, 7]))
    assert_agrees(TreeDrivenEncoder.from_file(tmp_path / "model"), renamed, model.apply(frame))


@needs_labels
def test_missing_code_that_changes_its_label_is_refused():
    model, frame = labelled(["Rome", "Oslo", "Bern"])
    model.set_params(missing=0).fit(frame, frame["size"] + (frame.city == "Rome"))
    check(model, frame)
    with pytest.raises(ValueError, match=r"missing=0.*'city'"):
        wrap(model).apply(reordered(frame))


@pytest.mark.parametrize("multi_index", [True, False])
def test_tuples_as_names(multi_index):
    X, y = plain_table()
    names = pd.Index([("a", 1), ("a", 2), ("b", 1)], tupleize_cols=multi_index)
    frame = pd.DataFrame(X, columns=names)
    check(xgb.XGBRegressor(**SMALL).fit(frame, y), frame)
