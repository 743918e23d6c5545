"""Each example runs with only what its docstring says to install."""

import re
import shlex

import numpy as np
import pandas as pd
import pytest

from tests import only

EXAMPLES = {file.stem: file.read_text("utf-8") for file in only.ROOT.glob("examples/*.py")}


def requirements(example):
    return shlex.split(re.search("pip install (.*)", EXAMPLES[example])[1])


def run(example, /, *args, **kwargs):
    return only.call(requirements(example), f"examples.{example}:main", *args, **kwargs)


def test_what_is_not_required_cannot_be_imported():
    for required, module in ((".", "pandas"), ("./runtime", "torch"), ("./runtime", "pyarrow")):
        with pytest.raises(AssertionError, match=f"No module named '{module}'"):
            only.call([required], f"{module}:anything")
    assert only.call(["./runtime[parquet]"], "pyarrow:cpu_count") > 0


@pytest.mark.parametrize("example", sorted(EXAMPLES))
def test_an_example_says_what_to_install(example):
    """The tests call `main`, so they would miss what reading its argument needs."""
    installed = only.closure(requirements(example))
    assert "pyarrow" in installed or "read_parquet" not in EXAMPLES[example]


def test_quick_start():
    assert run("quick_start", rows=500) < 0.55  # the classes' shares alone give 0.6


def test_own_module():
    booster, trained = run("own_module", steps=100)
    assert trained < booster


def test_claims(tmp_path):
    """Generated policies stand in for the public table. Their rate dips as the record worsens."""
    from examples import claims

    rng = np.random.default_rng(0)
    policies = pd.DataFrame(
        {name: rng.integers(50, 150, 1500) for name in claims.NUMBERS}
        | {name: rng.choice(list("ABC"), 1500) for name in claims.LABELS}
    ).sample(3000, replace=True, random_state=0)
    policies["Exposure"] = rng.uniform(0.1, 1, 3000)
    record = policies.BonusMalus / 50 - policies.BonusMalus.between(90, 100)
    policies["ClaimNb"] = rng.poisson(policies.Exposure * np.exp(record - 2))

    found = run("claims", policies, tmp_path, n_networks=1, max_epochs=8)
    assert found["test deviance"] < 0.9 * found["test deviance of one rate"]
    assert found["test deviance"] < 1.02 * found["test deviance of XGBoost"]
    assert found["training balance"] == pytest.approx(1, abs=1e-3)
    assert found["share of rates that ever fall"] == 0
    written = {path.name for path in tmp_path.iterdir()}
    assert written == {"claims.safetensors", "calibration.png", "reasons.png"}


def test_weekly(tmp_path):
    """Made-up customers with savings make a deposit. In the last fifth, so do all the students."""
    rng = np.random.default_rng(0)
    calls = pd.DataFrame({"balance": rng.normal(size=2500), "duration": 0})
    calls["job"] = rng.choice(["student", "retired", "services"], 2500)
    keen = (calls.job == "student") & (calls.index >= 2000)
    calls["y"] = np.where(calls.balance + 4 * keen > rng.normal(1, 0.5, 2500), "yes", "no")

    found = run("weekly", calls, tmp_path, n_trees=8, max_epochs=3)
    assert 0.1 < found["threshold"] < 0.9
    assert found["after"] < found["before"] / 2
    assert {path.name for path in tmp_path.iterdir()} == {"deposits.safetensors", "weekly.png"}


def test_read_the_trees(tmp_path):
    weights, rules = run("read_the_trees", tmp_path / "trees.png", steps=100)
    assert set(weights.nlargest(2).index) <= {"bmi", "bp", "s5", "s1", "s3"}
    assert (rules.booster != rules.trained).any()
    assert (tmp_path / "trees.png").read_bytes().startswith(b"\x89PNG")


def test_text_and_table():
    """The reviews are made up here, and only their text tells the answer."""
    from examples import text_and_table

    try:
        text_and_table.embed(["warm-up"])
    except OSError as error:
        pytest.skip(f"the text model cannot be downloaded: {error}")
    rng = np.random.default_rng(0)
    liked = rng.integers(2, size=200)
    reviews = pd.DataFrame(
        {name: rng.integers(50, size=200) for name in text_and_table.NUMBERS}
        | {name: rng.choice(["a", "b", None], 200) for name in text_and_table.LABELS}
        | {"Title": None, "Review Text": np.where(liked, "I love it", "Sent it back")}
        | {"Recommended IND": liked}
    )
    assert np.max(list(run("text_and_table", reviews).values())) < 0.3


def test_reasons(tmp_path):
    """Made-up applicants default if they rent and owe much. The example has no XGBoost."""
    import xgboost

    rng = np.random.default_rng(0)
    applicants = pd.DataFrame({name: rng.integers(100, size=400) for name in ("age", "debt")})
    applicants["home"] = pd.Categorical(rng.choice(["owned", "rented"], 400))
    defaults = (applicants.debt > 60) & (applicants.home == "rented")
    booster = xgboost.XGBClassifier(n_estimators=10, enable_categorical=True)
    booster.fit(applicants, defaults).save_model(tmp_path / "model.ubj")

    reasons = run("reasons", tmp_path / "model.ubj", applicants, tmp_path)
    assert reasons.index.equals(applicants.index[defaults])
    for debt, (_, found) in zip(applicants.debt[defaults], reasons.iterrows(), strict=True):
        assert {found["reason 1"], found["reason 2"]} == {f"debt is {debt}", "home is rented"}
    for plot in ("waterfall.png", "beeswarm.png"):
        assert (tmp_path / plot).read_bytes().startswith(b"\x89PNG")
