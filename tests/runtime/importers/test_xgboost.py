import json

import numpy as np
import pytest
import scipy.sparse
from hypothesis import given
from hypothesis import strategies as st

from deeptlf_runtime import TreeModel
from deeptlf_runtime.importers import import_model
from tests.runtime.importers import probes
from tests.runtime.importers.probes import assert_agrees, import_file, plain_table, wrap

xgb = pytest.importorskip("xgboost")
pd = pytest.importorskip("pandas")

VERSION = tuple(int(part) for part in xgb.__version__.split(".")[:2])
needs_labels = pytest.mark.skipif(VERSION < (3, 1), reason="XGBoost stores labels from 3.1 on")
SMALL = {"n_estimators": 3, "max_depth": 3, "n_jobs": 1}


def check(model, X, served=None):
    served = served or wrap(model)
    assert_agrees(served, X, model.apply(X), model.predict(X, output_margin=True))


def check_booster(booster, X, served=None, missing=np.nan, **options):
    data = xgb.DMatrix(X, missing=missing, enable_categorical=True)
    leaves = booster.predict(data, pred_leaf=True, **options)
    margin = booster.predict(data, output_margin=True, **options)
    assert_agrees(served or wrap(booster), X, leaves, margin)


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
    served = wrap(model)
    for rows in probes.precisions(probes.probe(model, X, infinite=False)):
        check(model, rows, served)
    rows = probes.probe(model, X)
    margin = model.predict(rows, output_margin=True)
    np.testing.assert_allclose(
        served.predict_margin(rows), margin.reshape(len(rows), -1), atol=1e-5
    )


OBJECTIVES = [
    *("reg:squarederror", "reg:squaredlogerror", "reg:logistic", "reg:pseudohubererror"),
    *("reg:absoluteerror", "reg:quantileerror", "reg:gamma", "reg:tweedie", "count:poisson"),
    *("binary:logistic", "binary:logitraw", "binary:hinge", "survival:cox", "survival:aft"),
    *("multi:softmax", "multi:softprob", "rank:pairwise", "rank:ndcg", "rank:map"),
    *(["reg:expectileerror"] if VERSION >= (3, 4) else []),
    *(["reg:normal", "reg:squaredlog1perror"] if VERSION >= (3, 5) else []),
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
    assert_agrees(probes.routing(ensemble), X, booster.predict(xgb.DMatrix(X), pred_leaf=True))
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
    booster.set_attr(scikit_learn='{"_estimator_type": "regressor"}')  # as the wrapper saves it
    booster.save_model(tmp_path / "model.ubj")
    check(model, X, TreeModel.from_file(tmp_path / "model.ubj"))
    assert probes.n_trees(import_model(booster)) == best + 3
    with pytest.raises(ValueError, match=f"n_rounds must be from 1 to {best + 3}"):
        import_model(model, n_rounds=best + 4)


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
    assert import_file(tmp_path / "model.json").trees.threshold.item() == np.float32(threshold)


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
    assert not len(import_model(model).trees.feature)
    check(model, X)


def test_missing_can_be_given_for_a_booster():
    X, y = plain_table()
    X[y > 0.5, 1] = -999
    booster = xgb.train({}, xgb.DMatrix(X, y, missing=-999), 2)
    check_booster(booster, X, wrap(booster, missing=-999), missing=-999)
    assert (wrap(booster).predict_leaves(X) != wrap(booster, missing=-999).predict_leaves(X)).any()


@pytest.mark.parametrize("container", [scipy.sparse.csr_matrix, scipy.sparse.csc_matrix])
def test_absent_is_missing_and_a_stored_zero_is_not(container):
    X, y = plain_table()
    sparse = container(np.where(abs(X) > 0.5, X, 0))
    sparse.data[::4] = 0
    model = xgb.XGBRegressor(**SMALL).fit(sparse, y + 9 * (abs(X[:, 0]) <= 0.5))
    check(model, sparse)
    assert (
        wrap(model).predict_leaves(sparse) != wrap(model).predict_leaves(sparse.toarray())
    ).any()


def test_integers_are_rounded_once():
    # Through float64 this is a tie that rounds down to 2^60; directly it rounds up.
    tricky = 2**60 + 2**36 + 1
    X = np.repeat([[2**60], [2**60 + 2**37]], 5, axis=0)
    model = xgb.XGBRegressor(n_estimators=1).fit(X, np.arange(10) // 5)
    rows = np.array([[tricky], [tricky - 2]])
    check(model, rows)
    for frame in (pd.DataFrame(rows), pd.DataFrame({0: [tricky, tricky - 2, None]}, dtype="Int64")):
        assert wrap(model).predict_leaves(frame)[:2, 0].tolist() == [2, 1]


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


@needs_labels
@pytest.mark.parametrize("labels", [["Rome", "Oslo", "Bern", "Lima"], [30, 10, -5, 2**40]])
def test_labels_are_read_as_this_version_reads_them(labels):
    model, frame = labelled(labels)
    for rows in (frame, reordered(frame)):
        check_booster(model.get_booster(), rows, wrap(model))
        sliced = TreeModel.from_model(model.get_booster()[:2], categories={"city": labels})
        assert_agrees(sliced, rows, model.apply(rows)[:, :2])


@needs_labels
def test_unseen_labels_are_refused_and_text_is_recoded():
    model, frame = labelled(["Rome", "Oslo", "Bern"])
    served = wrap(model)
    for same in (
        frame.astype({"city": object}),
        frame.assign(city=frame.city.cat.add_categories("X")),
    ):
        np.testing.assert_array_equal(served.predict_leaves(same), model.apply(frame))
    with pytest.raises(ValueError, match=r"'city' has labels .*Paris"):
        served.predict_leaves(
            frame.assign(city=frame.city.cat.rename_categories({"Rome": "Paris"}))
        )
    with pytest.raises(ValueError, match="'size'"):
        served.predict_leaves(frame.astype({"size": "category"}))


@needs_labels
def test_numbers_that_could_be_labels_or_codes_are_refused():
    model, frame = labelled([2, 1, 5])
    with pytest.raises(ValueError, match="its labels or its codes"):
        wrap(model).predict_leaves(frame.astype({"city": float}))


def test_a_frame_of_labels_is_refused_until_the_model_is_given_them():
    _, frame = labelled(["Rome", "Oslo", "Bern"])
    frame = frame.dropna()
    codes = np.stack([frame["size"], frame.city.cat.codes], axis=1)
    model = xgb.XGBRegressor(enable_categorical=True, feature_types=["q", "c"], **SMALL)
    model.fit(codes, frame.city == "Oslo")
    with pytest.raises(ValueError, match="categories="):
        wrap(model).predict(frame)
    served = TreeModel.from_model(model, categories={1: ["Rome", "Oslo", "Bern"]})
    assert_agrees(served, reordered(frame), model.apply(codes))


@needs_labels
@pytest.mark.parametrize(
    "labels",
    [
        *(["éa", "b", "a"], ["aé", "b", "c"], ["Köln", "Mainz", "Ulm"], ["éé", "aa", "b", "c"]),
        *([b"blue", b"green", b"red"], [b"K\xf6ln", b"Mainz", "é".encode()]),
    ],
    ids=ascii,
)
def test_labels_that_older_releases_cut_are_right_or_refused(labels):
    model, frame = labelled(labels)
    codes = frame.assign(city=frame.city.cat.codes.replace(-1, np.nan))
    data = xgb.DMatrix(codes.to_numpy(), feature_names=list(frame))
    leaves = model.get_booster().predict(data, pred_leaf=True)
    assert_agrees(wrap(model), codes.to_numpy(), leaves)
    for rows in (frame, reordered(frame), frame.astype({"city": object})):
        assert_agrees(TreeModel.from_model(model, categories={"city": labels}), rows, leaves)
        if VERSION >= (3, 4):
            assert_agrees(wrap(model), rows, leaves)
            continue
        with pytest.raises(ValueError, match=r"non-ASCII .*bytes.*categories="):
            wrap(model).predict(rows)


@needs_labels
def test_text_that_spells_bytes_is_sound():
    check(*labelled(["b'blue'", "b'green'", "b'red'"]))


def test_labels_and_base_score_as_release_three_five_writes_them(tmp_path):
    X = np.arange(30.0)[:, None] % 3
    data = xgb.DMatrix(X, X[:, 0], feature_types=["c"], enable_categorical=True)
    booster = xgb.train({"objective": "count:poisson", "base_score": 1e-6}, data, 2)
    document = json.loads(booster.save_raw("json")) | {"version": [3, 5, 0]}
    document["learner"]["learner_model_param"]["base_score"] = "[0E0]"
    column = {"offsets": [0, 2, 3, 4], "utf8_bytes": [195, 169, 97, 98]}
    document["learner"]["gradient_booster"]["model"]["cats"] = {"enc": [column]}
    (tmp_path / "model").write_text(json.dumps(document))
    found = TreeModel.from_file(tmp_path / "model").predict(pd.DataFrame({0: list("éab")}))
    np.testing.assert_allclose(found, booster.predict(data)[:3], rtol=1e-5)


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
            import_model(model)
    with pytest.raises(ValueError, match=r"no trees.*gblinear"):
        import_model(xgb.XGBRegressor(booster="gblinear", n_estimators=1).fit(X, y))
    with pytest.raises(ValueError, match="no trees"):
        import_model(xgb.train({}, xgb.DMatrix(X, y), 0))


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
    check_booster(booster, X, TreeModel.from_file(tmp_path / "old.json"))


def test_a_file_that_no_wrapper_saved_does_not_say_where_to_stop(tmp_path):
    X, y = plain_table()
    data, path = xgb.DMatrix(X, y), tmp_path / "model.ubj"
    stop = {"evals": [(xgb.DMatrix(X, -y), "other")], "early_stopping_rounds": 1}
    booster = xgb.train({"nthread": 1}, data, 9, verbose_eval=False, **stop)
    for saved, total in [(booster, 2), (xgb.train({}, data, 8, xgb_model=booster), 10)]:
        saved.save_model(path)
        with pytest.raises(ValueError, match=f"n_rounds={total} for .* or n_rounds=1 to"):
            import_file(path)
        check_booster(saved, X, TreeModel.from_file(path, n_rounds=total))
    for booster.best_iteration in (1, 99):
        booster.save_model(path)
        check_booster(booster, X, TreeModel.from_file(path))


def test_what_the_wrappers_of_version_one_saved(tmp_path):
    X, y = plain_table()
    X[y > 0.5, 1] = -999
    booster = xgb.train({"objective": "binary:logistic"}, xgb.DMatrix(X, y > 0, missing=-999), 2)
    booster.set_attr(scikit_learn=json.dumps({"missing": -999, "classes_": ["no", "yes"]}))
    booster.save_model(tmp_path / "model.json")
    served = TreeModel.from_file(tmp_path / "model.json")
    check_booster(booster, X, served, missing=-999)
    assert served.classes_.tolist() == ["no", "yes"]


@needs_labels
@pytest.mark.parametrize(("kind", "label"), [(12, 2**16 - 1), (14, 2**32 - 1), (13, -1)])
def test_unsigned_labels_stored_as_signed(tmp_path, kind, label):
    model, frame = labelled([5, -1, 7])
    document = json.loads(model.get_booster().save_raw("json"))
    document["learner"]["gradient_booster"]["model"]["cats"]["enc"][1]["type"] = kind
    (tmp_path / "model").write_text(json.dumps(document))
    renamed = frame.assign(city=frame.city.cat.rename_categories([5, label, 7]))
    assert_agrees(TreeModel.from_file(tmp_path / "model"), renamed, model.apply(frame))


@needs_labels
def test_a_missing_code_stays_with_its_label():
    model, frame = labelled(["Rome", "Oslo", "Bern"])
    model.set_params(missing=0).fit(frame, frame["size"] + (frame.city == "Rome"))
    check(model, frame)
    assert_agrees(wrap(model), reordered(frame), model.apply(frame))


@pytest.mark.parametrize("multi_index", [True, False])
def test_tuples_as_names(multi_index):
    X, y = plain_table()
    names = pd.Index([("a", 1), ("a", 2), ("b", 1)], tupleize_cols=multi_index)
    frame = pd.DataFrame(X, columns=names)
    check(xgb.XGBRegressor(**SMALL).fit(frame, y), frame)
