import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from examples import own_module, quick_start

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("page", ["README.md", "docs/operators.md"])
def test_the_code_on_a_page_runs(page, tmp_path, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    monkeypatch.chdir(tmp_path)
    exec("\n".join(blocks), {})


def test_links_between_pages_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for target in re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"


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
