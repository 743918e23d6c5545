"""The category labels that XGBoost stores from 3.1 on."""

import codecs
import re
from itertools import pairwise
from typing import Any

import numpy as np

from ..rules import Labels
from . import common
from .common import Options, integers

# By their `type`. UBJ has no unsigned types beyond a byte, so those labels are written as signed.
_INTEGERS = dict.fromkeys(range(9, 17), np.int64) | {12: np.uint16, 14: np.uint32}


def read(model: Any, options: Options) -> dict[int, Labels]:
    """The labels of each column that has any. Bytes that are not UTF-8 become surrogates."""
    stored, labels = model.get("cats", {}), {}
    options.check_keys(stored, "cats", "enc feature_segments sorted_idx")
    for j, column in enumerate(stored.get("enc", [])):
        options.check_keys(column, "a column's labels", "offsets type utf8_bytes values")
        values = integers(column["utf8_bytes" if "utf8_bytes" in column else "values"], "labels")
        if "offsets" in column:
            labels[j] = _texts(values, integers(column["offsets"], "category offsets").tolist())
        elif (kind := column.get("type", 15)) in _INTEGERS:
            labels[j] = tuple(values.astype(_INTEGERS[kind]).tolist())
        else:
            raise common.unknown("a column's labels", "type", kind)
    return {j: column for j, column in labels.items() if column}


def _texts(values: np.ndarray, offsets: list[int]) -> Labels:
    text = values.astype(np.uint8).tobytes()
    if [0, *offsets, len(text)] != sorted([0, *offsets, len(text)]):
        raise ValueError("the model is inconsistent: its category offsets are out of order")
    return tuple(text[a:b].decode(errors="surrogateescape") for a, b in pairwise(offsets))


def may_be_cut(labels: Labels, version: list[int]) -> bool:
    """Before 3.4, offsets from pandas count characters, not bytes. Saving again mends nothing.

    Damaged labels leave the trees sound, so they are refused only when a frame needs them.
    """
    text = "".join(map(str, labels))
    if text.isascii():
        # A label of bytes was stored as the start of its repr, such as "b'bl" for b"blue".
        return text.startswith(("b'", 'b"')) and not re.fullmatch(r"b(.).*\1", str(labels[0]))
    if version < [3, 4]:
        return True
    try:  # Text that was cut inside a character is still UTF-8 as a whole, but for its end.
        codecs.getincrementaldecoder("utf-8")().decode(text.encode(errors="surrogateescape"))
    except UnicodeDecodeError:
        return False
    return re.search("[\udc80-\udcff]", text) is not None
