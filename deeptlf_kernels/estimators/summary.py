"""A fitted model's account of itself, as plain text and as HTML."""

import html
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from .fitting.fitted import Fitted
from .tables.column import FittedColumn
from .tables.schema import Schema

# A heading and then rows, of which the first names the columns.
Section = tuple[str, list[tuple[str, ...]]]
_EXAMPLES, _LONGEST_EXAMPLE, _ROWS_IN_HTML = 3, 48, 1000
_CELL_STYLE = "text-align:left;padding-right:1em"


def as_text(fitted: Fitted) -> str:
    lines = []
    for heading, rows in _sections(fitted):
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += [heading, *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows), ""]
    return "\n".join(lines[:-1])


def as_html(fitted: Fitted) -> str:
    # Without these classes, a notebook would set what stands between two "$" as a formula.
    parts = ['<div class="tex2jax_ignore mathjax_ignore" style="max-height:40em;overflow:auto">']
    for heading, rows in _sections(fitted):
        parts.append(f"<p><b>{html.escape(heading)}</b></p><table>")
        for k, row in enumerate(rows[:_ROWS_IN_HTML]):
            tag = "td" if k else "th"
            cells = (f'<{tag} style="{_CELL_STYLE}">{html.escape(c)}</{tag}>' for c in row)
            parts.append(f"<tr>{''.join(cells)}</tr>")
        parts.append("</table>" + "<p>summary() lists the rest.</p>" * (len(rows) > _ROWS_IN_HTML))
    return "".join(parts) + "</div>"


def _sections(fitted: Fitted) -> Iterator[Section]:
    review, weights = fitted.review, fitted.family_weights
    scores = review.families if review else {}
    heading = "No validation score"
    if review and review.score is not None:
        heading = f"Validation score ({_shown(review.metric)}): {review.score:.5g}"
    rows: list[tuple[str, ...]] = [("family", "folds", "score", "weight")]
    for name in scores | weights:
        folds, score = (format(v, ".5g") for v in scores[name]) if name in scores else "--"
        rows.append((_shown(name), folds, score, f"{weights.get(name, 0):.3f}"))
    yield heading, rows

    readings = _readings(fitted)
    shares = [f"{v:.3f}" for v in fitted.importances] if review else "-" * len(readings)
    names = [*map(_shown, (fitted.offset_columns or fitted.reader).names)]
    rows = [("column", "importance", "read as"), *zip(names, shares, readings, strict=True)]
    yield "Columns", rows


def _readings(fitted: Fitted) -> list[str]:
    reader, given = fitted.reader, fitted.offset_columns
    offsets = sorted({*given.positions}) if given else []
    if isinstance(reader, Schema):
        found = [*map(_reading, reader.columns)]
        # Columns without names are numbered as in X, where the offset's count.
        own = [name for j, name in enumerate((given or reader).names) if j not in offsets]
        for j, names in _derived(reader, own).items():
            found[j] += f"; derived: {_some(names, str)}"
        for j in fitted.review.constant if fitted.review else ():
            found[j] = "dropped: one value in every row"
    else:
        labelled = [j in reader.rules.categorical for j in range(len(reader.names))]
        found = [f"{'labels' if each else 'number'}, as the ensemble reads it" for each in labelled]
        for j in reader.rules.ignored:
            found[j] = "dropped: the ensemble ignores it"
    for j in offsets:
        found.insert(j, "offset")
    return [*map(_shown, found)]


def _derived(schema: Schema, names: list[str]) -> dict[int, list[str]]:
    """The names of the further columns that each of X's goes into."""
    found = defaultdict(list)
    for j, part in schema.calendar:
        found[j].append(part)
    for words in schema.words:
        found[words.column].append(f"{len(words.terms):,} terms")
    if schema.combined:
        pairs = [(sign, (i, j)) for i, sign, j in schema.combined.pairs]
        for sign, columns in pairs + [("&", cross) for cross in schema.combined.crosses]:
            for j in columns:
                found[j].append(f" {sign} ".join(names[k] for k in columns))
    return found


def _reading(column: FittedColumn) -> str:
    if column.kind == "empty":
        rare = f"none of its {column.rare} labels is in two rows, as with an identifier"
        return "dropped: " + (rare if column.rare else "no values to learn from")
    labels = f"{len(column.labels):,} labels: {_some(column.labels)}"
    facts = {
        labels if column.labels else column.kind: True,
        f"from text ({', '.join(column.notations[:1])})": column.notations,
        f"in {column.unit!r}": column.unit,
        f"{_some(column.strays)} taken as gaps": column.strays,
        f"{column.rare} rare labels taken as gaps": column.rare,
        f"{1 - (column.known or 1):.1%} gaps": (column.known or 1) < 1,
    }
    return "; ".join(fact for fact, holds in facts.items() if holds)


def _some(texts: Sequence[str], show: Callable[[str], str] = repr) -> str:
    cut = (t[:_LONGEST_EXAMPLE] + "..." * (len(t) > _LONGEST_EXAMPLE) for t in texts[:_EXAMPLES])
    return ", ".join(map(show, cut)) + ", ..." * (len(texts) > _EXAMPLES)


def _shown(text: str) -> str:
    """A line break or a terminal's escape code would otherwise act, and not be seen."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)
