import numpy as np
import pandas as pd
import pytest

from examples import own_module, quick_start


def test_quick_start():
    assert quick_start.main(rows=500) < 0.55  # the classes' shares alone give 0.6


def test_own_module():
    booster, trained = own_module.main(steps=100)
    assert trained < booster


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
