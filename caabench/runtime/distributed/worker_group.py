"""Collective operations for training under torchrun. With a single process they are no-ops."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any, cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from caabench.errors import InputError
from caabench.runtime.distributed.environment import ProcessRank, open_torchrun_store, read_process_rank


@dataclass(frozen=True)
class WorkerGroup(ProcessRank):
    host_group: Any = None
    """A Gloo process group for CPU tensors and Python objects, which NCCL does not support."""

    def sum(self, values: ArrayLike) -> NDArray[np.float64]:
        """Return the elementwise sum of `values` over all workers."""
        total = np.array(values, np.float64)
        if self.count > 1:
            dist.all_reduce(torch.from_numpy(total), group=self.host_group)
        return total

    def gather[T](self, value: T) -> list[T]:
        """Return every worker's `value`, in rank order."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, self.host_group)
        return values

    def run_on_main[T](self, work: Callable[[], T]) -> T:
        """Call `work` on rank 0 only, and broadcast its result or its InputError to all ranks."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.is_main:
            try:
                outcome[0] = work()
            except InputError as error:
                outcome[0] = error
        dist.broadcast_object_list(outcome, 0, self.host_group)
        if isinstance(outcome[0], InputError):
            raise outcome[0]
        return cast(T, outcome[0])

    def broadcast_tensors(self, tensors: Iterable[Tensor]) -> None:
        """Overwrite the floating-point `tensors` with those of rank 0, in a single collective."""
        if self.count > 1 and (float_tensors := [tensor for tensor in tensors if tensor.is_floating_point()]):
            flat = torch.cat([tensor.flatten() for tensor in float_tensors])
            dist.broadcast(flat, 0)
            for tensor, part in zip(
                float_tensors, flat.split([t.numel() for t in float_tensors]), strict=True
            ):
                tensor.copy_(part.view_as(tensor))


@contextmanager
def open_worker_group() -> Iterator[WorkerGroup]:
    """Under torchrun, use the caller's default process group, or create one until the context exits."""
    process = read_process_rank()
    with ExitStack() as stack:
        if process.count > 1 and not dist.is_initialized():
            has_nccl = torch.cuda.is_available() and dist.is_nccl_available()
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if has_nccl else "gloo",
                store=open_torchrun_store(dist.constants.default_pg_timeout),
                rank=process.rank,
                world_size=process.count,
            )
            stack.callback(dist.destroy_process_group)
        yield (
            WorkerGroup(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))
            if process.count > 1
            else WorkerGroup()
        )
