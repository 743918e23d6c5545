"""Modules in spawned processes. One pair of processes runs every check, since starting is slow."""

import copy
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import deeptlf_kernels as dk
from tests.kernels.nn.modules import FOREST, MAKERS, OTHER, WITH_FOREST


def headed(module):
    return torch.nn.Sequential(module, torch.nn.Linear(3, 1))


def check_ddp(make, rank, x):
    torch.manual_seed(0)
    expected = headed(make())(x)
    torch.manual_seed(rank)
    model = DistributedDataParallel(headed(make()))
    assert_close(out := model(x), expected)
    out.sum().backward()
    model(x).sum().backward()
    assert_close(model(x), expected)


def check_shards_and_checkpoints(make, x, path):
    torch.manual_seed(0)
    whole, mesh = headed(make()), init_device_mesh("cpu", (2,))
    model, other = (fully_shard(m, mesh=mesh) for m in (copy.deepcopy(whole), headed(make())))
    dcp.save(get_model_state_dict(model), checkpoint_id=path)
    state = get_model_state_dict(other)
    dcp.load(state, checkpoint_id=path)
    set_model_state_dict(other, state)
    assert_close(other(x), whole(x))


def check_ranks_with_different_forests(make, rank, x, compiled=False):
    module = headed(make(OTHER if rank else FOREST))
    DistributedDataParallel(module)
    module = torch.compile(module, backend="eager", fullgraph=True) if compiled else module
    with (
        pytest.raises(Exception, match="not the forest that rank 0 has") if rank else nullcontext()
    ):
        module(x)


def work(rank, folder, x, sent, forest, estimator):
    torch.set_num_threads(1)
    for module, expected in sent:
        assert_close(module(x), expected)
    assert dk.encode(x, forest).equal(dk.encode(x, FOREST))
    assert_close(estimator[0].predict(x), estimator[1])

    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
    for name, make in MAKERS.items():
        check_ddp(make, rank, x)
        check_shards_and_checkpoints(make, x, folder / name)
    for make in WITH_FOREST.values():
        check_ranks_with_different_forests(make, rank, x)
    check_ranks_with_different_forests(WITH_FOREST["TreeLinear"], rank, x, compiled=True)
    dist.barrier()
    dist.destroy_process_group()


def test_spawned_ranks(tmp_path):
    x = torch.randn(60, 7)
    sent = [(module, module(x).detach()) for module in (make() for make in MAKERS.values())]
    model = dk.DeepTLFRegressor(n_networks=1, n_trees=3, max_epochs=1, device="cpu").fit(x, x[:, 0])
    torch.multiprocessing.spawn(work, (tmp_path, x, sent, FOREST, (model, model.predict(x))), 2)
