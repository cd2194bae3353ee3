"""The "memmap" process group: torch's arguments, handed to the planner."""

from __future__ import annotations

import datetime
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from memmap_rpc._util import private
from memmap_rpc.collectives.flat import as_source, as_target
from memmap_rpc.collectives.group import Group
from memmap_rpc.collectives.work import PairWork, Work, event

Tensor = torch.Tensor
Tensors = Sequence[Tensor]

_FINISH_SECONDS = 2.0
_Base: Any = dist.ProcessGroup  # Its stubs list overloads that only its C++ side has.


def new_group(options: Any) -> Group:
    labels = list(options.global_ranks_in_group) or range(options.group_size)
    seconds = options.timeout.total_seconds()
    return Group(options.store, options.group_rank, labels, seconds, dist.ProcessGroupGloo)


class ProcessGroup(_Base):
    """Torch fixes the names and signatures here. Its C++ code calls them too."""

    def __init__(self, group: Group) -> None:
        self.group, self._launch = group, group.sequencer.launch
        super().__init__(group.mesh.rank, group.mesh.size)
        self._name = self._description = ""

    supports_coalescing = supports_splitting = False

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        if len(tensors) != 1:
            return self.allreduce_coalesced(tensors, opts)
        operation = self.group.plan.all_reduce(tensors[0], getattr(opts, "reduceOp", opts))
        return self._launch("all_reduce", operation, opts, tensors)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        plan, op = self.group.plan, getattr(opts, "reduceOp", opts)
        operations = [plan.all_reduce(tensor, op) for tensor in tensors]
        return self._launch("all_reduce", plan.coalesced(tensors, operations), opts, tensors)

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        [tensor] = tensors
        operation = self.group.plan.reduce(tensor, getattr(opts, "reduceOp", None), _root(opts))
        return self._launch("reduce", operation, opts, tensors)

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = 0) -> Work:
        [tensor] = tensors = [tensors] if isinstance(tensors, Tensor) else tensors
        operation = self.group.plan.broadcast(tensor, _root(opts))
        return self._launch("broadcast", operation, opts, tensors)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        [parts], [input] = outputs, inputs
        return self._launch("all_gather", self.group.plan.all_gather(parts, input), opts, parts)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank, with a tensor for each input."""
        plan, by_input = self.group.plan, zip(*outputs, strict=True)
        operations = [plan.all_gather(*pair) for pair in zip(by_input, inputs, strict=True)]
        results = [tensor for of_rank in outputs for tensor in of_rank]
        return self._launch("all_gather", plan.coalesced(results, operations), opts, results)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self._launch("all_gather", self.group.plan.all_gather(output, input), opts, [output])

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        plan = self.group.plan
        operations = [plan.all_gather(*pair) for pair in zip(outputs, inputs, strict=True)]
        return self._launch("all_gather", plan.coalesced(outputs, operations), opts, outputs)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        [parts], [input] = outputs or [[]], inputs
        operation = self.group.plan.gather(parts, input, _root(opts))
        return self._launch("gather", operation, opts, parts)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        operation = self.group.plan.gather(output, input, _root(opts))
        return self._launch("gather", operation, opts, [output])

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        [output], [parts] = outputs, inputs or [[]]
        operation = self.group.plan.scatter(output, parts, _root(opts))
        return self._launch("scatter", operation, opts, outputs)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        operation = self.group.plan.all_to_all(outputs, inputs)
        return self._launch("all_to_all", operation, opts, outputs)

    def all_to_all_single(
        self, output: Tensor, input: Tensor, output_rows: Any, input_rows: Any, opts: Any = None
    ) -> Work:
        operation = self.group.plan.all_to_all_by_rows(output, input, output_rows, input_rows)
        return self._launch("all_to_all", operation, opts, [output])

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        [output], [parts] = outputs, inputs
        operation = self.group.plan.reduce_scatter(output, parts, getattr(opts, "reduceOp", opts))
        return self._launch("reduce_scatter", operation, opts, outputs)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        operation = self.group.plan.reduce_scatter(output, input, getattr(opts, "reduceOp", opts))
        return self._launch("reduce_scatter", operation, opts, [output])

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        plan, op = self.group.plan, getattr(opts, "reduceOp", opts)
        operations = [plan.reduce_scatter(*pair, op) for pair in zip(outputs, inputs, strict=True)]
        return self._launch("reduce_scatter", plan.coalesced(outputs, operations), opts, outputs)

    def barrier(self, opts: Any = None) -> Work:
        return self._launch("barrier", self.group.plan.barrier(), opts, [])

    # The same, as releases of torch before 2.13 call them.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    alltoall_base = all_to_all_single
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        with event("send"):
            future = self.group.pairs.send(as_source(*tensors), peer, tag)
        return PairWork(tensors, future, self.group.mesh, peer)

    def recv(self, tensors: Tensors, peer: int | None, tag: int) -> Work:
        with event("recv"):
            future = self.group.pairs.receive(as_target(*tensors), peer, tag)
        return PairWork(tensors, future, self.group.mesh, peer)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def shutdown(self) -> None:
        self.group.sequencer.finish(_FINISH_SECONDS)
        self.group.close()

    def abort(self) -> None:
        mesh = self.group.mesh
        mesh.fail(f"{mesh.name(mesh.rank)} aborted it")
        self.group.close()

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        self.group.mesh.timeout = timeout.total_seconds()

    @property
    def _device_types(self) -> list[torch.device]:
        # None while torch sets the group up: it would attach a recorder that needs a C++ backend.
        return [torch.device("cpu")] if self in private.process_groups.pg_map else []

    def _get_backend(self, device: torch.device) -> ProcessGroup:
        if torch.device(device).type != "cpu":
            raise RuntimeError(f"The memmap backend has no part for {device}.")
        return self

    get_backend = _get_backend

    def getBackendName(self) -> str:
        return "memmap"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    group_name = property(getGroupName)
    group_desc = property(getGroupDesc)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts))
