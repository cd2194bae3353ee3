"""The options of `init_rpc`, under torch's names."""

from __future__ import annotations

import enum
import numbers
from collections.abc import Iterator
from typing import Any

import torch

from memmap_rpc._codec.devices import count, named
from memmap_rpc._util import checks

DEFAULT_TIMEOUT = 60.0


class BackendType(enum.Enum):
    """Programs name this backend. It makes no difference."""

    TENSORPIPE = enum.auto()


class RpcBackendOptions:
    """`rpc_timeout` is the default timeout of a call, in seconds. `init_method` is a URL."""

    def __init__(self, rpc_timeout: Any = DEFAULT_TIMEOUT, init_method: str = "env://") -> None:
        if not isinstance(rpc_timeout, numbers.Real) or not isinstance(init_method, str):
            raise TypeError(
                "incompatible constructor arguments: rpc_timeout must be a number of seconds and "
                f"init_method a string, not {rpc_timeout!r} and {init_method!r}."
            )
        self.rpc_timeout: float = checks.real("rpc_timeout", rpc_timeout)
        self.init_method: str = init_method


class TensorPipeRpcBackendOptions(RpcBackendOptions):
    """The options that name transports and channels are accepted, and have no effect."""

    def __init__(
        self,
        *,
        num_worker_threads: int = 16,
        rpc_timeout: float = DEFAULT_TIMEOUT,
        init_method: str = "env://",
        device_maps: dict[str, dict[Any, Any]] | None = None,
        devices: list[Any] | None = None,
        _transports: list[str] | None = None,
        _channels: list[str] | None = None,
    ) -> None:
        super().__init__(rpc_timeout, init_method)
        self.num_worker_threads = checks.whole("num_worker_threads", num_worker_threads, 1)
        self.device_maps: dict[str, dict[torch.device, torch.device]] = {}
        for to, device_map in (device_maps or {}).items():
            self.set_device_map(to, device_map)
        self.set_devices(devices or [])

    def set_device_map(self, to: str, device_map: dict[Any, Any]) -> None:
        """Say on which device of the worker `to` the tensors of each of this one's arrive."""
        merged = dict(self.device_maps.get(to, {}))
        for ours, theirs in (map(named, pair) for pair in device_map.items()):
            if merged.setdefault(ours, theirs) != theirs:
                raise ValueError(
                    "`set_device_map` only supports 1-to-1 mapping, trying to map "
                    f"{ours} to {theirs} and {merged[ours]}"
                )
            if twins := [each for each in merged if each != ours and merged[each] == theirs]:
                raise ValueError(
                    "`device_map` only supports 1-to-1 mapping, trying to map "
                    f"{ours} and {twins[0]} to {theirs}"
                )
        self.device_maps[to] = merged

    def set_devices(self, devices: list[Any]) -> None:
        self.devices = list(map(named, devices))


def checked(backend: Any, options: Any) -> TensorPipeRpcBackendOptions:
    """The options of `init_rpc`. Torch's own backend and options will do too."""
    if backend is not None and getattr(backend, "name", None) != "TENSORPIPE":
        raise TypeError(f"Argument backend must be a member of BackendType, not {backend!r}.")
    if options is None:
        return TensorPipeRpcBackendOptions()
    if not hasattr(options, "init_method"):
        raise TypeError("Argument rpc_backend_options must be an instance of RpcBackendOptions.")
    if not hasattr(options, "num_worker_threads"):
        raise TypeError(
            f"Could not infer backend for options {options!r}: `rpc_backend_options` must be a "
            "`TensorPipeRpcBackendOptions`."
        )
    return TensorPipeRpcBackendOptions(
        num_worker_threads=options.num_worker_threads,
        rpc_timeout=options.rpc_timeout,
        init_method=options.init_method,
        device_maps=getattr(options, "device_maps", None),
        devices=getattr(options, "devices", None),
    )


def device_facts(options: TensorPipeRpcBackendOptions) -> list[Any]:
    """What `device_problems` must know of this worker, as JSON holds it."""
    present = [str(named(index)) for index in range(count())]
    maps = {to: [[*map(str, pair)] for pair in m.items()] for to, m in options.device_maps.items()}
    return [present, [*map(str, options.devices)], maps]


def device_problems(facts: dict[str, Any], is_whole_group: bool) -> Iterator[str]:
    """What is wrong with these workers' devices and maps. Torch's tests expect its wording."""

    def check(name: str, of: str, role: str, used: list[str]) -> Iterator[str]:
        present, listed, _ = facts[of]
        if not {*used} <= {"cpu", *present}:
            yield f"Node {name} has {role}devices with invalid indices: {used}. {of} has {present}."
        elif listed and not {*used} <= {"cpu", *listed}:
            yield f"Node {name} has unexpected {role}devices: {used}. {of} lists {listed}."

    for name, (_, listed, maps) in facts.items():
        if len({*listed}) < len(listed):
            yield f"Node {name} has duplicated devices: {listed}."
        yield from check(name, name, "", listed)
        for to, pairs in maps.items():
            yield from check(name, name, "source ", [ours for ours, _ in pairs])
            if to in facts:
                yield from check(name, to, "target ", [theirs for _, theirs in pairs])
            elif is_whole_group:
                yield f"Node {name} has invalid target node names in its device maps: {to}."
