"""A module that lives in another worker."""

from __future__ import annotations

import functools
from typing import Any, NoReturn

import torch
from torch import nn

from memmap_rpc._rpc import calls
from memmap_rpc._rpc.rrefs import RRef, remote
from memmap_rpc._runtime import UNSET_TIMEOUT, kinds
from memmap_rpc._util import private


class RemoteModule(nn.Module):
    """Makes `module_cls(*args, **kwargs)` in another worker, and runs `forward` there.

    `remote_device` is a worker's name or "rank:N", and then perhaps a device: "ps/cuda:0".
    """

    def __init__(
        self,
        remote_device: str,
        module_cls: type[nn.Module],
        args: tuple[Any, ...] | None = None,
        kwargs: dict[str, Any] | None = None,
    ) -> None:
        self._place(remote_device)
        self.module_rref = remote(
            self.on, _create, (module_cls, args or (), kwargs or {}, self.device)
        )

    @staticmethod
    def init_from_module_rref(remote_device: str, module_rref: RRef[nn.Module]) -> RemoteModule:
        """One for a module that exists already."""
        module = object.__new__(RemoteModule)
        module._place(remote_device)
        module.module_rref = module_rref
        return module

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._forward_by(kinds.CALL, args, kwargs)

    def forward_async(self, *args: Any, **kwargs: Any) -> Any:
        """A future of the result."""
        return self._forward_by(kinds.ASYNC_CALL, args, kwargs)

    def remote_parameters(self, recurse: bool = True) -> list[RRef[nn.Parameter]]:
        """RRefs to the module's parameters, as DistributedOptimizer takes them."""
        return calls.rpc_sync(self.on, _parameters, (self.module_rref, recurse))  # type: ignore[no-any-return]

    def get_module_rref(self) -> RRef[nn.Module]:
        return self.module_rref

    def train(self, mode: bool = True) -> RemoteModule:
        calls.rpc_sync(self.on, _train, (self.module_rref, mode))
        self.training = mode
        return self

    def __repr__(self) -> str:
        return f"RemoteModule({self.on}/{self.device})"

    def __getstate__(self) -> NoReturn:
        raise RuntimeError(
            "Cannot pickle RemoteModule in python pickler. RemoteModule can only be pickled when "
            "using RPC."
        )

    def _place(self, remote_device: str) -> None:
        nn.Module.__init__(self)
        worker, _, device = remote_device.partition("/")
        rank = worker.removeprefix("rank:")
        self.on: str | int = int(rank) if rank != worker and rank.isdecimal() else worker
        self.device = str(torch.device(device or "cpu"))

    def _forward_by(self, kind: int, args: Any, kwargs: Any) -> Any:
        rref = self.module_rref
        # As in torch, a device map takes the place of moving the inputs there and the outputs back.
        call = rref, "cpu" if rref._owner.device_map else self.device, args, kwargs
        return calls.send(kind, rref._owner, _forward, call, None, UNSET_TIMEOUT)


def _refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    advice = " Please use ``remote_parameters`` instead." if name == "parameters" else ""
    raise ValueError(f"Method ``{name}`` not supported for RemoteModule.{advice}")


# These would act on the empty local object, and so silently do nothing.
_REFUSED = """add_module apply bfloat16 buffers children cpu cuda double extra_repr float half ipu
    load_state_dict modules named_buffers named_children named_modules named_parameters parameters
    register_backward_hook register_buffer register_forward_hook register_forward_pre_hook
    register_parameter requires_grad_ share_memory state_dict to type xpu zero_grad"""
for _name in _REFUSED.split():
    setattr(RemoteModule, _name, functools.partial(_refuse, _name))


def reduce_remote_module(module: RemoteModule) -> tuple[Any, ...]:
    worker = module.on if isinstance(module.on, str) else f"rank:{module.on}"
    return RemoteModule.init_from_module_rref, (f"{worker}/{module.device}", module.module_rref)


def _create(module_cls: Any, args: Any, kwargs: Any, device: str) -> nn.Module:
    if not isinstance(module := module_cls(*args, **kwargs), nn.Module):
        raise ValueError(
            "Expect `module_cls(*args, **kwargs)` returns an instance of <class nn.Module>, but it "
            f"returns an instance of {type(module)}."
        )
    return module.to(device)


def _forward(rref: RRef[nn.Module], device: str, args: Any, kwargs: Any) -> Any:
    if device == "cpu":
        return rref.local_value()(*args, **kwargs)
    args, kwargs = private.tree_map_only(
        torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs)
    )
    return private.tree_map_only(
        torch.Tensor, torch.Tensor.cpu, rref.local_value()(*args, **kwargs)
    )


def _parameters(rref: RRef[nn.Module], recurse: bool) -> list[RRef[nn.Parameter]]:
    return [RRef(parameter) for parameter in rref.local_value().parameters(recurse)]


def _train(rref: RRef[nn.Module], mode: bool) -> None:
    rref.local_value().train(mode)
