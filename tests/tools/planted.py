"""What a rehearsal of `tools.gpu_check` must survive. Only that collects this file."""

import ctypes

import pytest


def test_failure():
    pytest.fail("planted")


def test_crash():
    ctypes.string_at(0)


def test_hang():
    # In C and holding the GIL, as a call to the driver may.
    ctypes.PyDLL(None).pause()


def test_after_them():
    assert ctypes.string_at(b"reached") == b"reached"
