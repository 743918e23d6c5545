import ast
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from .common import ESTIMATORS

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("page", ["estimators.md", "saved-models.md", "large-data.md"])
def test_examples_in_the_docs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    # Generated policies stand in for the public table.
    policies = pd.DataFrame({"IDpol": range(300), "Exposure": rng.uniform(0.1, 1, 300)})
    policies["Area"] = rng.choice(list("ABC"), 300)
    policies.assign(ClaimNb=rng.poisson(policies.Exposure)).to_parquet("fremtpl2.parquet")
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_the_documented_parameters_are_the_real_ones(kind):
    family, task = re.fullmatch("(.*)(Classifier|Regressor)", kind.__name__).groups()
    text, listed = (DOCS / "estimators.md").read_text("utf-8"), {}
    for title in ("All six", f"{task}s", family):
        table = text.split(f"| {title} | Default |")[1].split("\n\n")[0]
        rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", table, re.MULTILINE)
        listed |= {name: ast.literal_eval(default) for name, default in rows}
    assert listed == kind().get_params()
