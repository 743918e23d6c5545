import ast
import re
from pathlib import Path

import pytest

from .common import ESTIMATORS

DOCS = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("kind", ESTIMATORS)
def test_the_documented_parameters_are_the_real_ones(kind):
    family, task = re.fullmatch("(.*)(Classifier|Regressor)", kind.__name__).groups()
    text, listed = (DOCS / "estimators.md").read_text("utf-8"), {}
    for title in ("All six", f"{task}s", family):
        table = text.split(f"| {title} | Default |")[1].split("\n\n")[0]
        rows = re.findall(r"^\| `(\w+)` \| `(.*?)` \|", table, re.MULTILINE)
        listed |= {name: ast.literal_eval(default) for name, default in rows}
    assert listed == kind().get_params()
