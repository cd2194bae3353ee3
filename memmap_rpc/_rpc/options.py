"""The options of `init_rpc`, under torch's names."""

from __future__ import annotations

import enum
import numbers
from typing import Any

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
    """The options that name devices, transports and channels are accepted, and have no effect."""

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
        self.device_maps, self.devices = dict(device_maps or {}), list(devices or ())

    def set_device_map(self, to: str, device_map: dict[Any, Any]) -> None:
        self.device_maps[to] = {**self.device_maps.get(to, {}), **device_map}

    def set_devices(self, devices: list[Any]) -> None:
        self.devices = list(devices)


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
    )
