"""A prepared model's steps, under AddressSanitizer and UBSan."""

import pytest
import torch

from deeptlf_kernels import _C
from tests.estimators.serving.models import FITS, assert_matches, lowered, rows

pytestmark = pytest.mark.filterwarnings("ignore:the columns")


@pytest.mark.parametrize("target", _C.instruction_sets())
@pytest.mark.parametrize("name", FITS)
def test_steps_stay_within_their_arrays(host, target, name):
    for dtype, counts in ((torch.float32, (1, 43)), (torch.float64, (2, 19))):
        module, table, builder = lowered(name, dtype)
        for count in counts:
            x = rows(table, count)
            assert_matches(host.program(torch.from_numpy(x), builder), module, x, dtype)
