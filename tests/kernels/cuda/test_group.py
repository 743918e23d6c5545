import pytest
import torch
import torch.distributed as dist

from deeptlf_kernels.estimators.ranks import ALONE, join


@pytest.fixture
def own_group(device):
    backend = "nccl" if device == "cuda" else "gloo"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("own_group")
def test_a_gpu_without_an_index_joins_the_callers_group():
    assert join(torch.device("cuda")) == ALONE
