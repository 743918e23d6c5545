"""Every objective's link, against the library's own prediction."""

import numpy as np
import pytest
from sklearn import ensemble

from deeptlf_runtime.importers import import_model
from tests.runtime.importers.probes import ROWS, classes, import_file, plain_table, wrap

X, Y = plain_table()
TARGETS = {
    "real": Y,
    "positive": np.exp(Y / 3),
    "binary": classes(Y, 2),
    "classes": classes(Y, 3),
    "pairs": np.stack([classes(Y, 2), X[:, 0] > 0], axis=1),
    "interval": np.stack([np.exp(Y / 3), np.exp(Y / 3) + 1], axis=1),
}


def cases(**objectives):
    return [(name, target) for target, names in objectives.items() for name in names.split()]


def predict(model, **options):
    return wrap(model, **options).predict(X)


def check(model, expected, **options):
    found = predict(model, **options)
    assert found.shape == expected.shape
    np.testing.assert_allclose(found, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("objective", "target"),
    cases(
        real="reg:squarederror reg:pseudohubererror reg:absoluteerror reg:quantileerror",
        positive="""reg:squaredlogerror count:poisson reg:gamma reg:tweedie survival:cox
            survival:aft reg:expectileerror reg:normal reg:squaredlog1perror""",
        binary="binary:logistic reg:logistic binary:logitraw binary:hinge rank:map",
        classes="multi:softprob multi:softmax rank:pairwise rank:ndcg",
        pairs="binary:logistic",
    ),
)
def test_xgboost(objective, target):
    xgb = pytest.importorskip("xgboost")
    since = {"reg:expectileerror": (3, 4), "reg:normal": (3, 5), "reg:squaredlog1perror": (3, 5)}
    if tuple(map(int, xgb.__version__.split(".")[:2])) < since.get(objective, ()):
        pytest.skip("this XGBoost lacks the objective")
    y = TARGETS[target]
    data = xgb.DMatrix(X, y, label_lower_bound=abs(Y), label_upper_bound=abs(Y) + 1)
    params = {"objective": objective, "nthread": 1, "eta": 1}
    params |= {"num_class": 3} if "multi" in objective else {}
    params |= {f"{objective[4:-5]}_alpha": [0.4, 0.5, 0.6]} if "tile" in objective else {}
    booster = xgb.train(params, data, 4)
    if objective == "multi:softmax":
        np.testing.assert_array_equal(predict(booster).argmax(1), booster.predict(data))
        np.testing.assert_allclose(predict(booster).sum(1), 1, 1e-6)
    else:
        check(booster, booster.predict(data))


def lightgbm(target, **params):
    lgb = pytest.importorskip("lightgbm")
    params |= {"verbose": -1, "num_threads": 1, "bagging_fraction": 0.8, "bagging_freq": 1}
    return lgb.train(params, lgb.Dataset(X, TARGETS[target], group=[ROWS]), 4)


@pytest.mark.parametrize("more", [{}, {"boosting": "rf", "reg_sqrt": True, "sigmoid": 0.7}])
@pytest.mark.parametrize(
    ("objective", "target"),
    cases(
        real="regression regression_l1 huber fair quantile mape",
        positive="poisson gamma tweedie",
        binary="binary cross_entropy cross_entropy_lambda",
        classes="multiclass multiclassova lambdarank rank_xendcg",
    ),
)
def test_lightgbm(objective, target, more):
    booster = lightgbm(
        target, objective=objective, num_class=3 if "multi" in objective else 1, **more
    )
    check(booster, booster.predict(X))
    check(booster, booster.predict(X, num_iteration=2), n_rounds=2)


def test_custom_objective_has_a_margin_and_no_link():
    booster = lightgbm("real", objective=lambda raw, data: (raw - Y, np.ones(ROWS)))
    np.testing.assert_allclose(wrap(booster).predict_margin(X)[:, 0], booster.predict(X))
    with pytest.raises(ValueError, match="custom objective"):
        predict(booster)


@pytest.mark.parametrize("objective", ["novel", "regression cube:1"])
def test_unknown_objective_is_named(tmp_path, objective):
    text = lightgbm("real").model_to_string().replace("=regression", f"={objective}")
    (tmp_path / "model").write_text(text)
    with pytest.raises(ValueError, match=f"'{objective}' is not known"):
        import_file(tmp_path / "model").margin.link.inverse(np.zeros((1, 1)))


@pytest.mark.parametrize(
    ("loss", "target"),
    cases(
        real="""RMSE MAE Quantile MultiQuantile:alpha=0.2,0.8 Expectile:alpha=0.3 Lq:q=3 LogCosh
            Huber:delta=1 RMSEWithUncertainty Cox""",
        positive="MAPE LogLinQuantile Poisson Tweedie:variance_power=1.5",
        interval="MultiRMSE MultiRMSEWithMissingValues SurvivalAft",
        binary="Logloss CrossEntropy Focal:focal_alpha=0.3;focal_gamma=2",
        classes="MultiClass MultiClassOneVsAll",
        pairs="MultiLogloss MultiCrossEntropy",
        ranks="PairLogit YetiRank LambdaMart QueryRMSE QuerySoftMax GroupQuantile",
    ),
)
def test_catboost(tmp_path, loss, target):
    cb = pytest.importorskip("catboost")
    small = {"iterations": 2, "depth": 2, "thread_count": 1, "allow_writing_files": False}
    small |= {"loss_function": loss, "verbose": 0}
    if target == "ranks":
        model = cb.CatBoostRanker(**small).fit(X, classes(Y, 2), group_id=np.arange(ROWS) // 10)
        expected = model.predict(X)
    elif target in ("binary", "classes", "pairs"):
        model = cb.CatBoostClassifier(**small).fit(X, TARGETS[target])
        expected = model.predict_proba(X)[:, 1 if target == "binary" else slice(None)]
    else:
        model = cb.CatBoostRegressor(**small).fit(X, TARGETS[target])
        expected = model.predict(X)
    check(model, expected)
    model.save_model(str(tmp_path / "model"), format="json")
    assert import_file(tmp_path / "model").margin.link == import_model(model).margin.link


@pytest.mark.parametrize(
    ("model", "target"),
    [
        (ensemble.RandomForestRegressor(2), "real"),
        (ensemble.RandomForestClassifier(2), "classes"),
        (ensemble.BaggingClassifier(n_estimators=2), "classes"),
        (ensemble.AdaBoostClassifier(n_estimators=3), "binary"),
        (ensemble.AdaBoostClassifier(n_estimators=3), "classes"),
        (ensemble.GradientBoostingRegressor(n_estimators=2, loss="huber"), "real"),
        (ensemble.GradientBoostingClassifier(n_estimators=2), "binary"),
        (ensemble.GradientBoostingClassifier(n_estimators=2, loss="exponential"), "binary"),
        (ensemble.GradientBoostingClassifier(n_estimators=2), "classes"),
        (ensemble.HistGradientBoostingRegressor(max_iter=2), "real"),
        (ensemble.HistGradientBoostingRegressor(max_iter=2, loss="poisson"), "positive"),
        (ensemble.HistGradientBoostingRegressor(max_iter=2, loss="gamma"), "positive"),
        (ensemble.HistGradientBoostingClassifier(max_iter=2), "binary"),
        (ensemble.HistGradientBoostingClassifier(max_iter=2), "classes"),
    ],
)
def test_sklearn(model, target):
    model.set_params(random_state=0).fit(X, TARGETS[target])
    expected = getattr(model, "predict_proba", model.predict)(X)
    check(model, expected[:, 1] if target == "binary" else expected)
