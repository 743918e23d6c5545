"""The processes that train one model together. Outside `torchrun` there is one."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place. All ranks must call the methods together, in the same order."""

    rank: int = 0
    size: int = 1

    def gather(self, work: Callable[[], T]) -> list[T]:
        """Each rank's result. An error on one is raised on all, so that none is left waiting."""
        if self.size == 1:
            return [work()]
        outcomes: list[Any] = [None] * self.size
        try:
            result = work()
        except Exception as error:
            dist.all_gather_object(outcomes, (None, error))
            raise
        dist.all_gather_object(outcomes, (result, None))
        for _, failure in outcomes:
            if failure is not None:
                raise failure
        return [result for result, _ in outcomes]

    def lead(self, work: Callable[[], T]) -> T:
        """Do `work` on the first rank alone, and give every rank its result."""
        results: list[Any] = self.gather(lambda: None if self.rank else work())
        return results[0]

    def sum(self, values: Tensor) -> Tensor:
        if self.size > 1:
            values = values.clone()
            dist.all_reduce(values)
        return values

    def parallel(self, network: torch.nn.Module) -> torch.nn.Module:
        """`network`, with its gradients averaged over the ranks."""
        if self.size == 1:
            return network
        # A static graph may leave parameters unused, such as the embeddings of a numeric table.
        return torch.nn.parallel.DistributedDataParallel(
            network, broadcast_buffers=False, static_graph=True
        )


ALONE = Ranks()


def join(device: torch.device) -> Ranks:
    """Use the caller's process group, or start the one that `torchrun` describes."""
    if not (dist.is_available() and dist.is_initialized()):
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return ALONE
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        # Kept for later fits: starting a group twice in one launch is not reliable.
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # where NCCL stages the objects that ranks exchange
    return Ranks(dist.get_rank(), dist.get_world_size())
