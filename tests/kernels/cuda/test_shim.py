"""The host shim catches the mistakes that it is there for."""

import pytest
import torch

from tests.kernels.cuda.host import DriverError, unwritten


def run(host, fault):
    out = unwritten(2, 256, dtype=torch.int32)
    host.call("fault", {"out": out}, fault=fault)
    return out


@pytest.mark.parametrize("target", ["cuda-address", "cuda-thread"])
def test_a_sound_kernel_passes(host):
    assert torch.equal(run(host, 0), torch.arange(256).roll(-32).int().expand(2, -1))


@pytest.mark.parametrize(
    ("fault", "target", "report"),
    [
        pytest.param(1, "cuda-thread", "data race", id="a warp's barrier for a block's"),
        pytest.param(2, "cuda-address", "deadlock", id="a thread skips a barrier"),
        pytest.param(3, "cuda-address", "heap-buffer-overflow", id="past shared memory"),
        pytest.param(4, "cuda-address", "misaligned", id="a misaligned vector"),
        pytest.param(5, "cuda-thread", "data race", id="two blocks write one place"),
    ],
)
def test_a_mistake_is_reported(host, fault, report):
    with pytest.raises(DriverError, match=report):
        run(host, fault)
