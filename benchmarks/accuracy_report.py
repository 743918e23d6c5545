"""The tables and the plot of docs/accuracy.md, from the results of `benchmarks.accuracy`."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from statistics import geometric_mean, mean
from typing import Any

from matplotlib.figure import Figure

from benchmarks.datasets import WITH_TEXT

# From quick to slow.
TABLES = [
    *("titanic", "boston", "telco", "wine_quality_white", "lambdarank", "mslr", "higgs"),
    *("credit_default", "clothing_reviews", "bank_marketing", "california", "california_raw"),
    *("bike_sharing", "amazon_access", "covertype", "adult", "cell2cell", "avocado", "protein"),
    *("letter", "fremtpl2"),
]
# Every model is run on these.
COMMON = ["higgs", "credit_default", "california"]
BOOSTERS = {"xgboost": "XGBoost", "lightgbm": "LightGBM", "catboost": "CatBoost"}
BLEND = "bagged_blend"
BAGS = {f"{model}_bagged": f"{name}, bagged" for model, name in BOOSTERS.items()} | {
    BLEND: "Blend of the bags"
}
OURS = {"deeptlf": "DeepTLF", "neurotree": "NeuroTree", "hybrid": "Hybrid"}
OTHERS = {
    "hybrid_single": "Hybrid, n_networks=1",
    "realmlp": "RealMLP",
    "mlp": "MLP",
    "deeptlf_paper": "DeepTLF, paper's recipe",
    "random_forest": "Random forest",
    "leaves_linear": "Leaves + linear",
    "linear": "Linear",
}
NAMES = BOOSTERS | BAGS | OURS | OTHERS
_PUBLISHED = [
    ("deeptlf", "california", "0.215"),
    ("deeptlf", "avocado", "0.021"),
    ("deeptlf", "cell2cell", "0.557"),
    ("deeptlf", "credit_default", "0.427"),
    ("neurotree", "boston", "13.2"),
    ("neurotree", "titanic", "0.445"),
    ("neurotree", "higgs", "0.453, on all 11 million rows"),
]


def boosters_for(table: str) -> list[str]:
    # One CatBoost had not finished there after 18 minutes.
    return [name for name in BOOSTERS if (table, name) != ("fremtpl2", "catboost")]


def models_for(table: str) -> list[str]:
    """`BLEND` stands for the bags too."""
    if table.endswith(WITH_TEXT):
        return ["hybrid"]
    ours = ["hybrid"] if table == "fremtpl2" else OURS
    return [*ours, BLEND, *boosters_for(table), *(OTHERS if table in COMMON else ())]


class Figures:
    """Means over the folds that all of a table's models have, so that they can be compared."""

    def __init__(self, results: Mapping[str, Mapping[str, Any]]) -> None:
        self.runs: dict[str, dict[str, dict[str, Any]]] = defaultdict(lambda: defaultdict(dict))
        for key, result in results.items():
            table, model, fold = key.split("/")
            self.runs[table][model][fold] = result
        self.tables = [t for t in dict.fromkeys([*TABLES, *self.runs]) if t in self.runs]
        models = dict.fromkeys([*NAMES, *(model for run in self.runs.values() for model in run)])
        self.models = [m for m in models if any(m in run for run in self.runs.values())]

    def folds(self, table: str) -> set[str]:
        return set.intersection(*map(set, self.runs[table].values()))

    def get(self, measure: str, table: str, model: str) -> float | None:
        if model not in self.runs.get(table, {}):
            return None
        found = [self.runs[table][model][fold].get(measure) for fold in self.folds(table)]
        return mean(found) if found and None not in found else None

    def ratio(self, table: str, model: str) -> float | None:
        """The loss over the best booster's."""
        own, *rivals = (self.get("loss", table, each) for each in (model, *BOOSTERS))
        return own / min(filter(None, rivals)) if own and all(rivals) else None

    def over_bags(self, table: str, model: str) -> float | None:
        """The loss over that of the best bagged rival."""
        own, *rivals = (self.get("loss", table, each) for each in (model, *BAGS))
        return own / min(filter(None, rivals)) if own and any(rivals) else None

    def summary(self, model: str, tables: Sequence[str]) -> tuple[float, float] | None:
        """Geometric means of the ratio and of the fit's time, if every table has both."""
        pairs = [(self.ratio(table, model), self.get("fit_s", table, model)) for table in tables]
        if not pairs or not all(all(pair) for pair in pairs):
            return None
        ratio, seconds = map(geometric_mean, zip(*pairs, strict=True))
        return ratio, seconds


def sections(figures: Figures) -> dict[str, str]:
    def measure(name: str) -> Callable[[str, str], float | None]:
        return lambda table, model: figures.get(name, table, model)

    main = [m for m in figures.models if m not in OTHERS | BAGS]
    bagged = [*BAGS, "hybrid"]
    singles = [t for t in figures.tables if figures.runs[t].keys() & BOOSTERS.keys()]
    texts = [t for t in figures.tables if t.removesuffix(WITH_TEXT) + WITH_TEXT in figures.tables]
    return {
        "bagged": _bagged(figures),
        "fit": _grid(figures, "Fit, seconds", bagged, measure("fit_s"), ".1f"),
        "text": _grid(figures, "AUC", bagged, measure("auc"), ".3f", texts),
        "summary": _summary(figures),
        "loss": _grid(figures, "Test loss", main, measure("loss"), "#.4g", singles),
        "gini": _grid(figures, "Gini", bagged, measure("gini"), ".3f"),
        "ndcg": _grid(figures, "NDCG@10", bagged, measure("ndcg"), ".3f"),
        "published": _published(figures),
    }


def _grid(
    figures: Figures,
    title: str,
    models: Sequence[str],
    value: Callable[[str, str], float | None],
    style: str,
    tables: Sequence[str] | None = None,
) -> str:
    rows = [[t, *(_cell(value(t, m), style) for m in models)] for t in tables or figures.tables]
    head = [title, *(NAMES.get(model, model) for model in models)]
    return _markdown(head, (row for row in rows if any(row[1:])))


def _bagged(figures: Figures) -> str:
    ratios = {t: ratio for t in figures.tables if (ratio := figures.over_bags(t, "hybrid"))}
    rows = [
        [t, *(_cell(figures.get("loss", t, m), "#.4g") for m in (*BAGS, "hybrid")), f"{ratio:.3f}"]
        for t, ratio in sorted(ratios.items(), key=lambda pair: pair[1])
    ]
    if ratios:
        rows.append(["Geometric mean", *[""] * 5, f"{geometric_mean(ratios.values()):.3f}"])
    return _markdown(["Test loss", *BAGS.values(), "Hybrid", "Hybrid over the best"], rows)


def _summary(figures: Figures) -> str:
    rows = [
        [name, *(_cell(figures.ratio(t, model), ".3f") for t in COMMON), f"{r:.3f}", f"{s:.1f}"]
        for model, name, r, s in _points(figures)
    ]
    return _markdown(["Loss over the best booster's", *COMMON, "Mean", "Fit, seconds"], rows)


def _points(figures: Figures) -> list[tuple[str, str, float, float]]:
    found = [(m, NAMES.get(m, m), figures.summary(m, COMMON)) for m in figures.models]
    return sorted(((m, name, *pair) for m, name, pair in found if pair), key=lambda p: p[2])


def _published(figures: Figures) -> str:
    rows = []
    for model, table, published in _PUBLISHED:
        losses = (figures.get("loss", table, each) for each in (model, f"{model}_paper"))
        rows.append([f"{NAMES[model]}, {table}", published, *(_cell(v, "#.3g") for v in losses)])
    return _markdown(["Test loss", "Published", "Here", "With the paper's recipe"], rows)


def _cell(value: float | None, style: str) -> str:
    return "" if value is None else format(value, style).rstrip(".")


def _row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _markdown(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join([_row(head), "|---|" + "--:|" * (len(head) - 1), *map(_row, rows)])


def fill(page: Path, texts: Mapping[str, str]) -> None:
    """Put each text between the page's `<!-- name -->` and the next `<!-- end -->`."""
    marked = re.compile(r"<!-- (\w+) -->\n.*?<!-- end -->", re.DOTALL)
    new = marked.sub(
        lambda m: f"<!-- {m[1]} -->\n\n{texts[m[1]]}\n\n<!-- end -->", page.read_text("utf-8")
    )
    page.write_text(new, "utf-8")


def plot(figures: Figures, path: Path) -> None:
    """Loss against fit time. A model of far higher loss would squeeze the others together."""
    points = [point for point in _points(figures) if point[2] < 1.5]
    if not points:
        return
    figure = Figure((8, 5), layout="constrained")
    axes = figure.subplots()
    for model, name, ratio, seconds in points:
        ours = model in OURS or model.startswith("hybrid")
        axes.scatter(seconds, ratio, color="C3" if ours else "C0")
        beside = (5, 3 if model in OURS else -9)
        axes.annotate(name, (seconds, ratio), beside, textcoords="offset points", fontsize=8)
    axes.axhline(1, color="grey", linewidth=0.8)
    axes.set(xscale="log", xlabel="Fit, seconds on one thread", xmargin=0.15)
    axes.set(ylabel="Test loss over the best booster's")
    axes.set_title(f"Geometric means over {', '.join(COMMON)}", fontsize=10)
    figure.savefig(path, dpi=100)
