"""Free text: how it is told from labels, and how it becomes a few dense columns."""

from __future__ import annotations

import re
import unicodedata
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from deeptlf_runtime.reading.columns import Column

from . import cells
from .column import without_caches

# Scripts that put no space around a word or its endings. Each character of theirs is a word here,
# and so is an emoji: Thai, Lao, Burmese, Khmer, symbols, kana, Han, Hangul.
_SINGLE = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2600-\u27bf\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
    "\U0001f300-\U0001faff"
)
# What parts words. `\w` will not do, since it leaves out the vowel signs of Indic scripts.
_BETWEEN = (
    r"\s!-&(-/:-@\[-`{-~"
    "\u00a1\u00ab\u00bb\u00bf\u060c\u061b\u061f\u06d4\u0964\u0965\u0f0b\u0f0d\u1361-\u1368"
    "\u2000-\u2018\u201a-\u206f\u3000-\u303f"
)
# Saved models depend on this and on `_folded`.
_WORD = re.compile(f"[!?{_SINGLE}]|[^{_BETWEEN}{_SINGLE}]+")
_PHRASE = re.compile(rf"\S\s+\S|[{_SINGLE}]{{2}}")
_TEXTS_TRIED, _CHARACTERS_TRIED, _TEXTS_COUNTED, _MOST_TERMS = 2000, 1000, 20_000, 30_000
_LEAST_NEW, _LEAST_SHARED, _LEAST_WORDS = 0.25, 0.25, 10


def is_free_text(rows: Counter[str]) -> bool:
    """From the number of rows with each cell. Labels recur, and identifiers share no words."""
    if [*rows.values()].count(1) < _LEAST_NEW * rows.total():
        return False
    texts = [text[:_CHARACTERS_TRIED] for text in sorted(rows)[:: len(rows) // _TEXTS_TRIED + 1]]
    if 2 * sum(bool(_PHRASE.search(text)) for text in texts) < len(texts):
        return False
    words = Counter(word for text in texts for word in set(_WORD.findall(_folded(text))))
    shared = [n for word, n in words.items() if n > 1 and not word.isdigit()]
    return len(shared) >= _LEAST_WORDS and sum(shared) >= _LEAST_SHARED * words.total()


@dataclass(frozen=True, eq=False)
class Words:
    """Projects the TF-IDF of a column's words and pairs of words on a few `directions`."""

    column: int
    terms: tuple[str, ...]
    idf: np.ndarray  # [terms]
    directions: np.ndarray  # [terms, columns]

    @classmethod
    def fit(cls, position: int, column: Column) -> Words:
        """With the commonest terms that two rows have, and no directions yet."""
        found, rows = column.distinct()
        rows, analyze = rows[rows >= 0], _vectorizer().build_analyzer()
        texts = [cells.label(found[k]) for k in rows[:: len(rows) // _TEXTS_COUNTED + 1]]
        counts = Counter(term for text in texts for term in set(analyze(text)))
        shared = sorted((-n, term) for term, n in counts.items() if n > 1)[:_MOST_TERMS]
        idf = 1 + np.log((1 + len(texts)) / np.array([1.0 - n for n, _ in shared], np.float32))
        return cls(position, tuple(term for _, term in shared), idf, np.empty((len(idf), 0)))

    def to_json(self) -> dict[str, Any]:
        return without_caches(self)

    __getstate__ = to_json

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Words:
        terms, idf, directions = tuple(map(str, data["terms"])), data["idf"], data["directions"]
        if not 0 < len(set(terms)) == len(terms) == len(directions) or directions.ndim != 2:
            raise ValueError("its words do not match their weights")
        if not (np.isfinite(idf).all() and np.isfinite(directions).all()):
            raise ValueError("its words have weights that are not numbers")
        return cls(int(data["column"]), terms, idf.reshape(len(terms)), directions)

    def weighed(self, column: Column) -> Any:
        """The sparse `[rows, terms]`. A gap has no terms."""
        found, rows = column.distinct()
        return self._vectorizer.transform([*map(cells.label, found), ""])[rows]

    @cached_property
    def _vectorizer(self) -> TfidfVectorizer:
        vectorizer = _vectorizer(vocabulary=self.terms)
        vectorizer.idf_ = self.idf
        return vectorizer


def _vectorizer(**settings: Any) -> TfidfVectorizer:
    return TfidfVectorizer(
        preprocessor=_folded,
        token_pattern=_WORD.pattern,
        ngram_range=(1, 2),
        sublinear_tf=True,
        dtype=np.float32,
        **settings,
    )


def _folded(text: str) -> str:
    return unicodedata.normalize("NFKC", text).casefold().replace("\u2019", "'")
