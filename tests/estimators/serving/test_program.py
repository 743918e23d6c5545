"""A prepared program gives what its module gives, on every instruction set."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

from deeptlf_kernels import _C
from deeptlf_kernels.estimators.serving.builder import StepKind

from .models import FITS, assert_matches, lowered, rows

pytestmark = pytest.mark.filterwarnings("ignore:the columns")


@pytest.fixture
def instruction_sets():
    usual = _C.instruction_set()
    yield (_C.use_instruction_set(name) for name in _C.instruction_sets())
    _C.use_instruction_set(usual)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", FITS)
def test_each_row_is_the_modules_whatever_its_batch(name, dtype, instruction_sets, set_threads):
    module, table, builder = lowered(name, dtype)
    program, x = builder.program(), rows(table, 413)
    for _ in instruction_sets:
        set_threads(1)
        whole = program(x)
        assert_matches(whole, module, x, dtype)
        for size in (1, 2, 5, 17, 67):
            parts = [program(x[first : first + size]) for first in range(3, 70, size)]
            assert_array_equal(np.concatenate(parts)[:67], whole[3:70])
        set_threads(2)
        assert_array_equal(program(x), whole)
        assert program(x[:0]).shape == (0, whole.shape[1])


def test_the_cases_take_every_step():
    steps = [step for name in FITS for step in lowered(name, torch.float32)[2].steps]
    assert {step.kind for step in steps} == set(StepKind)


def test_too_few_columns_are_refused():
    _, table, builder = lowered("deeptlf", torch.float32)
    with pytest.raises(RuntimeError, match=r"shape \[rows, 6\]"):
        builder.program()(table[:, :5].numpy())
