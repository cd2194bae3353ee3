"""Taking a model's state apart for `Weights`, and matching one model's keys with another's."""

from __future__ import annotations

import functools
from collections.abc import MutableMapping
from typing import Any, NamedTuple

import torch

from memmap_rpc.replay.schema import check_keys, is_branch, items_of

EXTRA_STATE = "_extra_state"  # Under this last key, a state_dict has what `get_extra_state` gave.
_WRAPPERS = ("module", "_orig_mod")  # Of DDP and DataParallel, and of torch.compile.


class Spec(NamedTuple):
    """A tensor that is stored once, under one key or under several that are tied."""

    keys: list[str]
    dtype: torch.dtype
    shape: tuple[int, ...]


class State:
    """A Module, dict or TensorDict by dotted keys, so that the three forms agree."""

    def __init__(self, source: Any, what: str) -> None:
        self.what = what
        self.module = source if isinstance(source, torch.nn.Module) else None
        self.tree = source if self.module is None else self.module.state_dict(keep_vars=True)
        if not is_branch(self.tree):
            raise TypeError(
                f"{what} must be a Module, dict or TensorDict, not {type(source).__name__}."
            )
        self.tensors: dict[str, Any] = {}
        self._prefixes: dict[str, str] = {}  # Which dict has each tensor.
        self.extras: dict[str, tuple[Any, str]] = {}  # The dict that has each, and its key there.
        if self._collect(self.tree, "") > len(self.tensors) + len(self.extras):
            raise ValueError(f"{what} has two keys that are the same when joined with dots.")

    def _collect(self, branch: Any, prefix: str) -> int:
        """Returns how many entries it found."""
        count = 0
        for key, value in items_of(branch):
            if key == EXTRA_STATE or key.endswith(f".{EXTRA_STATE}"):
                self.extras[prefix + key] = branch, key
            elif is_branch(value):
                count += self._collect(value, f"{prefix}{key}.") - 1
            else:
                self.tensors[prefix + key], self._prefixes[prefix + key] = value, prefix
            count += 1
        return count

    def specs(self) -> list[Spec]:
        """A module's tensors are tied if they are the same memory, and so are Parameters.

        Other tensors must also be two objects in one dict, as in a state_dict. One object under two
        keys may be a mere example, and two dicts may be models that only start out the same.
        """
        specs: dict[Any, Spec] = {}
        seen: set[int] = set()
        for key in self.tensors:
            tensor = self._tensor(key)
            identity = memory_of(tensor)
            if self.module is None and not isinstance(tensor, torch.nn.Parameter) and identity:
                identity = None if id(tensor) in seen else (identity, self._prefixes[key])
            seen.add(id(tensor))
            new = Spec([], tensor.dtype, tuple(tensor.shape))
            specs.setdefault(identity or key, new).keys.append(key)
        return list(specs.values())

    def rename(self, keys: frozenset[str]) -> None:
        """Give the entries these keys, which may differ from their own by wrappers."""
        if (own := frozenset((*self.tensors, *self.extras))) != keys:
            names = _names(own, keys, self.what)
            self.tensors = {names[key]: value for key, value in self.tensors.items()}
            self.extras = {names[key]: value for key, value in self.extras.items()}

    def matching(self, spec: Spec, *, cast: bool = False) -> list[torch.Tensor]:
        """The tensors under a spec's keys, without those that are the same memory as the first."""
        tensors = [self._tensor(key) for key in spec.keys]
        for key, tensor in zip(spec.keys, tensors, strict=True):
            if tensor.dtype is spec.dtype and tensor.shape == spec.shape:
                continue
            can_cast = tensor.shape == spec.shape and all(
                dtype.is_floating_point for dtype in (tensor.dtype, spec.dtype)
            )
            if not (cast and can_cast):
                hint = " To convert it, pass cast=True." * (can_cast and self.what == "into")
                raise ValueError(
                    f"{key!r} in {self.what} is {tensor.dtype} of shape {tuple(tensor.shape)}, "
                    f"and must be {spec.dtype} of shape {spec.shape}.{hint}"
                )
        first, *others = tensors
        return [first, *(other for other in others if memory_of(other) != memory_of(first))]

    def _tensor(self, key: str) -> torch.Tensor:
        value = self.tensors[key]
        if (
            not isinstance(value, torch.Tensor)
            or value.layout is not torch.strided
            or value.is_quantized
            or value.is_meta
        ):
            raise TypeError(f"{key!r} must be a dense tensor with data, not {value!r:.60}.")
        return value

    def get_extras(self) -> dict[str, Any]:
        return {key: branch[name] for key, (branch, name) in self.extras.items()}

    def set_extras(self, values: dict[str, Any]) -> None:
        for key, (branch, name) in self.extras.items():
            is_loaded_later = self.module is not None
            branch[name] = values[key] if is_loaded_later else _merged(branch[name], values[key])

    def needs_loading(self) -> bool:
        """Whether this is a module with state that is not its own tensors, as a hook's copies."""
        if self.module is None:
            return False
        own = set(map(id, (*self.module.parameters(), *self.module.buffers())))
        return bool(self.extras) or not own.issuperset(map(id, self.tensors.values()))


def memory_of(tensor: torch.Tensor) -> Any:
    """Equal for two tensors that are the same elements, or None if it has none."""
    if not (address := tensor.data_ptr()):
        return None
    flags = tensor.is_conj(), tensor.is_neg()
    return tensor.device, address, tensor.dtype, tensor.shape, tensor.stride(), flags


@functools.lru_cache(16)
def _names(own: frozenset[str], wanted: frozenset[str], what: str) -> dict[str, str]:
    def bare(key: str) -> str:
        *parents, last = key.split(".")
        return ".".join([*(name for name in parents if name not in _WRAPPERS), last])

    found, known = ({bare(key): key for key in keys} for keys in (own, wanted))
    if len(found) < len(own) or len(known) < len(wanted):  # It has a true child of such a name.
        found, known = _without_prefix(own), _without_prefix(wanted)
    check_keys(
        what,
        [(key,) for name, key in known.items() if name not in found],
        [(key,) for name, key in found.items() if name not in known],
    )
    return {key: known[name] for name, key in found.items()}


def _without_prefix(keys: frozenset[str]) -> dict[str, str]:
    names = {key: key for key in keys}
    while names and (prefix := next(iter(names)).partition(".")[0]) in _WRAPPERS:
        if not all(name.startswith(f"{prefix}.") for name in names):
            break
        names = {name.partition(".")[2]: key for name, key in names.items()}
    return names


def _merged(old: Any, new: Any) -> Any:
    """`new`, in the tensors of `old` where they fit, since those may be a module's own."""
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        if (old.shape, old.dtype) == (new.shape, new.dtype):
            with torch.inference_mode():
                old.copy_(new)
            return old
    elif isinstance(old, MutableMapping) and isinstance(new, dict) and set(old) == set(new):
        for key, value in new.items():
            old[key] = _merged(old[key], value)
        return old
    return new
