import numpy as np
import pandas as pd
import pytest

from examples import claims, own_module, quick_start, read_the_trees


def test_quick_start():
    assert quick_start.main(rows=500) < 0.55  # the classes' shares alone give 0.6


def test_own_module():
    booster, trained = own_module.main(steps=100)
    assert trained < booster


def test_claims(tmp_path):
    """Generated policies stand in for the public table. Their rate dips as the record worsens."""
    rng = np.random.default_rng(0)
    policies = pd.DataFrame(
        {name: rng.integers(50, 150, 1500) for name in claims.NUMBERS}
        | {name: rng.choice(list("ABC"), 1500) for name in claims.LABELS}
    ).sample(3000, replace=True, random_state=0)
    policies["Exposure"] = rng.uniform(0.1, 1, 3000)
    record = policies.BonusMalus / 50 - policies.BonusMalus.between(90, 100)
    policies["ClaimNb"] = rng.poisson(policies.Exposure * np.exp(record - 2))

    found = claims.main(policies, tmp_path, n_networks=1, max_epochs=8)
    assert found["test deviance"] < 0.9 * found["test deviance of one rate"]
    assert found["test deviance"] < 1.02 * found["test deviance of XGBoost"]
    assert found["training balance"] == pytest.approx(1, abs=1e-3)
    assert found["share of rates that ever fall"] == 0
    written = {path.name for path in tmp_path.iterdir()}
    assert written == {"claims.safetensors", "calibration.png", "reasons.png"}


def test_read_the_trees(tmp_path):
    weights, rules = read_the_trees.main(tmp_path / "trees.png", steps=100)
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
    assert np.max(list(text_and_table.main(reviews).values())) < 0.3
