"""Each name is read back as a person would read it, and must describe its bit."""

import re

import numpy as np
import pytest
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor

from deeptlf_kernels import Forest, TreeDrivenEncoder
from deeptlf_kernels.nn.rule_names import rule_names

wrap = TreeDrivenEncoder.from_model

pd = pytest.importorskip("pandas")

pytestmark = pytest.mark.filterwarnings("ignore:the model stores no labels")


def holds(rule, frame):
    name, test = re.fullmatch(r"(\w+) (.*?)(?: #\d+)?", rule).groups()
    column = frame[name]
    for suffix, combine in [
        (" or missing or 0", lambda bit: bit | column.isna() | (column == 0)),
        (" or missing", lambda bit: bit | column.isna()),
        (" and not 0", lambda bit: bit & (column != 0)),
    ]:
        if test.endswith(suffix):
            return combine(holds(f"{name} {test.removesuffix(suffix)}", frame))
    if test.startswith("is "):
        gaps = column.isna() | ((column == 0) & test.endswith("or 0"))
        return gaps ^ test.startswith("is not")
    if listed := re.fullmatch(r"(not )?in \((.*)\)", test):
        inside = column.astype(str).isin(listed[2].split(" | "))
        return column.notna() & (inside ^ bool(listed[1]))
    sign, number = test.split()
    return {">": column.gt, ">=": column.ge}[sign](float(number))


def lightgbm(**settings):
    return pytest.importorskip("lightgbm").LGBMRegressor(
        n_estimators=5, min_child_samples=3, min_data_per_group=1, verbose=-1, n_jobs=1, **settings
    )


MODELS = {
    "default": lambda: None,
    "lightgbm": lightgbm,
    "lightgbm, zero as missing": lambda: lightgbm(zero_as_missing=True),
    "histogram": lambda: HistGradientBoostingRegressor(max_iter=5, min_samples_leaf=3),
    "forest": lambda: RandomForestRegressor(n_estimators=3, random_state=0),
    "catboost": lambda: pytest.importorskip("catboost").CatBoostRegressor(
        iterations=3, depth=4, verbose=0, allow_writing_files=False, thread_count=1
    ),
}


@pytest.mark.parametrize("kind", MODELS)
def test_names_describe_their_bits(kind):
    rng = np.random.default_rng(0)
    n = 300
    frame = pd.DataFrame(
        {
            "age": rng.choice([np.nan, 18.5, 37.25, 60], n),
            "change": rng.choice([-2.5, -1, 0, 1, 3], n),
            "city": pd.Categorical(rng.choice(np.array(["Rome", "Köln", "Ulm", "Oslo", None]), n)),
            "zone": pd.Categorical(rng.choice([10, 20, 30], n)),
        }
    )
    y = 3 * frame.age.isna() + frame.change**2 + 4 * (frame.city == "Köln") + (frame.zone == 20)
    if kind in ("forest", "catboost"):
        frame = frame[["age", "change"]]
    encoder = TreeDrivenEncoder(MODELS[kind](), n_rounds=3).fit(frame, y + rng.normal(size=n))
    names = encoder.get_feature_names_out()
    assert len(set(names)) == len(names) > 15
    assert not re.search(r'[][<{}:,"]', "".join(names))
    for name, bit in zip(names, encoder.transform(frame).T, strict=True):
        np.testing.assert_array_equal(holds(name, frame), bit, err_msg=name)


def test_thresholds_read_as_the_library_wrote_them():
    X, y = np.array([[37.0], [38.0]] * 5), np.arange(10) % 2
    forest = RandomForestRegressor(n_estimators=2, bootstrap=False).fit(X, y)
    names = wrap(forest).get_feature_names_out(["age"])
    assert [name.replace(" or missing", "") for name in names] == ["age > 37.5", "age > 37.5 #2"]


def test_long_lists_are_cut_short():
    X = np.arange(600)[:, None] % 30
    model = HistGradientBoostingRegressor(max_iter=1, categorical_features=[0])
    name = wrap(model.fit(X, X[:, 0] < 15)).get_feature_names_out()[0]
    assert re.fullmatch(r"x0 (not )?in \((\d+ \| ){8}7 more\)( or missing)?", name)


def test_names_stay_distinct_when_a_label_looks_like_a_repeat():
    forest = Forest.from_arrays([0, 0, 1], [1, 1, 1], [True] * 3)
    names = rule_names(forest, False, ["a", "a"], lambda feature, _: ["1", "1 #2"][feature])
    assert names == ["a >= 1", "a >= 1 #3", "a >= 1 #2"]
