"""The 32 bits that CatBoost keeps of a category label: the low half of its CityHash64.

This is version 1.0 of Pike and Alakuijala's function. Later versions, which are the ones that
packages offer, give other values.
"""

from __future__ import annotations

from functools import lru_cache
from struct import unpack_from

_MASK = 2**64 - 1
_K0, _K1, _K2, _K3 = 0xC3A5C85C97CB3127, 0xB492B66FBE98F273, 0x9AE16A3B2F90404F, 0xC949D7C7509E6557
_PAIR = 0x9DDFEA08EB382D69


@lru_cache(maxsize=1 << 14)
def label_hash(text: bytes) -> int:
    """As a signed number, which is how a model stores and combines it."""
    size = len(text)
    full = _short(text) if size <= 32 else _medium(text) if size <= 64 else _long(text)
    return (full + 2**31) % 2**32 - 2**31


# Sums and products may outgrow 64 bits until one of these three moves high bits down.
def _rotated(value: int, bits: int) -> int:
    value &= _MASK
    return value >> bits | value << 64 - bits


def _stirred(value: int) -> int:
    value &= _MASK
    return value ^ value >> 47


def _paired(low: int, high: int) -> int:
    return _stirred((high ^ _stirred((low ^ high) * _PAIR)) * _PAIR) * _PAIR


def _short(text: bytes) -> int:
    size = len(text)
    if size > 16:
        a, b, d, c = unpack_from("<2Q", text) + unpack_from("<2Q", text, size - 16)
        a, c = a * _K1, c * _K2
        low = _rotated(a - b, 43) + _rotated(c, 30) + d * _K0
        return _paired(low, a + _rotated(b ^ _K3, 20) - c + size)
    if size > 8:
        head, tail = unpack_from("<Q", text) + unpack_from("<Q", text, size - 8)
        return _paired(head, _rotated(tail + size, size)) ^ tail
    if size > 3:
        head, tail = unpack_from("<I", text) + unpack_from("<I", text, size - 4)
        return _paired(size + 8 * head, tail)
    if size:
        head, tail = text[0] + 256 * text[size // 2], size + 4 * text[-1]
        return _stirred(head * _K2 ^ tail * _K3) * _K2
    return _K2


def _medium(text: bytes) -> int:
    def half(start: int, second: int, third: int, last: int) -> tuple[int, int]:
        total = start + second + third
        turns = _rotated(start + last, 52) + _rotated(start, 37) + _rotated(start + second, 7)
        return total + last, turns + _rotated(total, 31)

    head, tail = unpack_from("<4Q", text), unpack_from("<4Q", text, len(text) - 32)
    v = half(head[0] + (len(text) + tail[2]) * _K0, *head[1:])
    w = half(head[2] + tail[0], *tail[1:])
    return _stirred(_stirred((v[0] + w[1]) * _K2 + (w[0] + v[1]) * _K0) * _K0 + v[1]) * _K2


def _long(text: bytes) -> int:
    def absorb(words: tuple[int, ...], a: int, b: int) -> tuple[int, int]:
        first, total = a + words[0], a + sum(words[:3])
        high = _rotated(b + first + words[3], 21) + _rotated(total, 44) + first
        return total + words[3] & _MASK, high & _MASK

    size = len(text)
    tail = unpack_from("<8Q", text, size - 64)
    y = tail[6] ^ _K1
    v, w = absorb(tail[:4], size, y), absorb(tail[4:], size * _K1, _K0)
    z = (tail[1] ^ _K0) + _stirred(v[1]) * _K1
    x, y = _rotated(z + unpack_from("<Q", text)[0], 39) * _K1, _rotated(y, 33) * _K1
    for start in range(0, size - 64, 64):
        words = unpack_from("<8Q", text, start)
        mixed = _rotated(x + y + v[0] + words[2], 37) * _K1 ^ w[1]
        y = _rotated(y + v[1] + words[6], 42) * _K1 ^ v[0]
        x, z = _rotated(z ^ w[0], 33), mixed
        v, w = absorb(words[:4], v[1] * _K1, z + w[0]), absorb(words[4:], x + w[1], y)
    return _paired(_paired(v[0], w[0]) + _stirred(y) * _K1 + z, _paired(v[1], w[1]) + x)
