"""Universal Binary JSON, as far as XGBoost writes it. Typed arrays become NumPy arrays.

XGBoost's own loader trusts the lengths in a file, so a damaged one can take the process down.
"""

from typing import Any

import numpy as np

_NUMBERS = {
    marker.encode(): np.dtype(code)
    for marker, code in zip("iUIlLdD", ["i1", "u1", ">i2", ">i4", ">i8", ">f4", ">f8"], strict=True)
}
_CONSTANTS = {b"Z": None, b"T": True, b"F": False}


def loads(data: bytes) -> Any:
    return _Reader(data).value()


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.at = 0

    def take(self, size: int) -> bytes:
        if self.at + size > len(self.data):
            raise ValueError(f"it is truncated: byte {self.at} starts a value that does not end")
        self.at += size
        return self.data[self.at - size : self.at]

    def skip(self, marker: bytes) -> bool:
        found = self.data.startswith(marker, self.at)
        self.at += found
        return found

    def damaged(self, expected: str) -> ValueError:
        return ValueError(f"it is damaged: expected {expected} before byte {self.at}")

    def length(self) -> int:
        dtype = _NUMBERS.get(self.take(1))
        if dtype is None or dtype.kind == "f":
            raise self.damaged("a length")
        return int.from_bytes(self.take(dtype.itemsize))

    def text(self) -> str:
        return self.take(self.length()).decode()

    def value(self) -> Any:
        if (marker := self.take(1)) == b"[":
            return self.array()
        if marker == b"{":
            return self.mapping()
        if marker == b"S":
            return self.text()
        if marker in _CONSTANTS:
            return _CONSTANTS[marker]
        return self.numbers(marker, 1).item()

    def numbers(self, marker: bytes, count: int) -> np.ndarray:
        if marker not in _NUMBERS:
            raise self.damaged("a type marker")
        return np.frombuffer(self.take(count * _NUMBERS[marker].itemsize), _NUMBERS[marker])

    def array(self) -> Any:
        marker = self.take(1) if self.skip(b"$") else None
        if not self.skip(b"#"):
            raise self.damaged("a count")
        count = self.length()
        return self.numbers(marker, count) if marker else [self.value() for _ in range(count)]

    def mapping(self) -> dict[str, Any]:
        members = {}
        while not self.skip(b"}"):
            key = self.text()
            members[key] = self.value()
        return members
