"""`Weights`: the latest version of a model's state, for any number of processes.

    | the header of `versions.py` | description |...| slot 0 | slot 1 | slot 2 |

A slot has each tensor, and then the length and the bytes of the extra state, if there is any.
"""

from __future__ import annotations

import copy
import io
import json
import pickle
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch

from memmap_rpc import _memory as memory
from memmap_rpc import _net as net
from memmap_rpc._memory import Region
from memmap_rpc._util import checks
from memmap_rpc.errors import ClosedError
from memmap_rpc.replay import holder, versions
from memmap_rpc.replay.holder import never_traced
from memmap_rpc.replay.state import Spec, State

_ALIGNMENT = 64
_MIN_EXTRA_BYTES = 1 << 20
_PIECE_BYTES = 16 << 20  # A reader shows its progress after each, which takes a few milliseconds.


class Weights:
    """Whole versions of a Module, state_dict or TensorDict, with buffers. `source` is version 1.

    Send it as an argument of an RPC, of `spawn` or of multiprocessing. Any thread of any holder may
    publish or pull. A `name` lets other processes of this user `attach` while any holder lives.
    """

    _KIND = "Weights"
    __deepcopy__ = holder.refuse_copy

    def __init__(self, source: Any, *, name: str | None = None) -> None:
        state = State(source, "source")
        specs, extra_bytes = state.specs(), len(_pack(state))
        if not (specs or extra_bytes):
            raise ValueError("source has no tensors in it.")
        room = extra_bytes and max(2 * extra_bytes, _MIN_EXTRA_BYTES)
        description = {
            "name": net.checked_name(name),
            "tensors": [[keys, str(dtype).split(".")[1], shape] for keys, dtype, shape in specs],
            "extras": list(state.extras),
            "room": room,
        }
        text = json.dumps(description).encode()
        *_, size = _offsets(specs, room, len(text))
        region = memory.pool.zeros(size)
        region.view()[:8].cast("q")[0] = len(text)
        region.view()[versions.HEADER_BYTES :][: len(text)] = text
        self._store = _Store(region)
        self.publish(source)
        self._withdraw_name = holder.announce(self, name, region, is_new=True)

    @classmethod
    def attach(cls, name: str, *, timeout: float = 30) -> Weights:
        """Join the weights with this name, waiting up to `timeout` for them."""
        return _arrive(net.find(cls._KIND, name, checks.seconds(timeout)))

    @property
    def version(self) -> int:
        """The latest version that was published whole."""
        return self._store.versions.version

    @never_traced
    def publish(self, source: Any) -> int:
        """Copy `source` in as a new version, and return that."""
        return self._store.publish(State(source, "source"))

    def pull(
        self, into: Any, *, newer_than: int = 0, timeout: float | None = 0, cast: bool = False
    ) -> int:
        """Copy the latest version into the tensors of `into`, if it is above `newer_than`.

        Waits up to `timeout` seconds for such a version, or for ever with None. Returns the version
        that `into` holds: the one copied, or else `newer_than`. With `cast`, floating-point tensors
        may have another dtype than the published ones.
        """
        if timeout == 0 and self._store.versions.version <= newer_than:
            return newer_than
        return self._pull(into, newer_than, checks.seconds(timeout), cast)

    def close(self) -> None:
        """Let go of the weights. Their memory is freed when their last holder does."""
        if (store := vars(self).pop("_store", None)) is not None:
            self._withdraw_name()
            store.versions.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (holder.portable(self, self._store.versions.region),)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name in ("_store", "version"):
                raise ClosedError("These weights were closed.")
            raise AttributeError(f"'Weights' object has no attribute {name!r}")

    @never_traced
    def _pull(self, into: Any, newer_than: int, timeout: float | None, cast: bool) -> int:
        has_come = self._store.versions.wait(newer_than, timeout)
        store = self._store  # It may have been closed meanwhile.
        return store.pull(State(into, "into"), cast) if has_come else newer_than


class _Store:
    """One holder's tensors over the slots."""

    def __init__(self, region: Region) -> None:
        self.versions, length = versions.Versions(region), region.view()[:8].cast("q")[0]
        description = json.loads(bytes(region.view()[versions.HEADER_BYTES :][:length]))
        self.name: str | None = description["name"]
        self._specs = [
            Spec(keys, getattr(torch, dtype), tuple(shape))
            for keys, dtype, shape in description["tensors"]
        ]
        self._keys = frozenset(description["extras"]).union(*(spec.keys for spec in self._specs))
        self._room: int = description["room"]
        offsets = _offsets(self._specs, self._room, length)
        storage = memory.shared_storage(region)
        self._tensors: list[list[torch.Tensor]] = []
        self._extras: list[memoryview] = []
        for _ in range(versions.COUNT):
            with torch.inference_mode(False):
                self._tensors.append([_tensor(storage, next(offsets), s) for s in self._specs])
            self._extras.append(region.view()[next(offsets) :][: 8 + self._room])

    def publish(self, state: State) -> int:
        state.rename(self._keys)
        sources = []
        for spec in self._specs:
            first, *untied = state.matching(spec)
            if not all(torch.equal(first, other.to(first.device)) for other in untied):
                raise ValueError(f"{spec.keys} were tied in version 1, and differ in source.")
            sources.append(first)
        if len(extra := _pack(state)) > self._room:
            raise ValueError(
                f"The extra state has grown to {len(extra)} bytes, and there is room for "
                f"{self._room}. Make new Weights from this source."
            )

        def fill(slot: int) -> None:
            with torch.no_grad():
                for target, source in zip(self._tensors[slot], sources, strict=True):
                    target.copy_(source)
            self._extras[slot][: 8 + len(extra)] = len(extra).to_bytes(8, "little") + extra

        return self.versions.write(fill)

    def pull(self, state: State, cast: bool) -> int:
        state.rename(self._keys)
        targets = [state.matching(spec, cast=cast) for spec in self._specs]
        for spec, tensors in zip(self._specs, targets, strict=True):
            if any(map(memory.repeats_elements, tensors)):
                raise ValueError(f"{spec.keys[0]!r} in into is expanded, and cannot be written.")
        if not (state.extras or state.needs_loading()):
            return self._read(targets)[0]
        before = {key: tensor.detach().clone() for key, tensor in state.tensors.items()}
        extras_before = copy.deepcopy(state.get_extras())

        def load(extras: dict[str, Any]) -> None:
            state.set_extras(extras)
            if state.module is not None:
                with torch.inference_mode(any(t.is_inference() for t in state.tensors.values())):
                    state.module.load_state_dict(state.tree)

        try:
            version, extra = self._read(targets)
            load(torch.load(io.BytesIO(extra), "cpu", weights_only=False) if extra else {})
        except BaseException:
            with torch.inference_mode():
                for key, tensor in state.tensors.items():
                    tensor.copy_(before[key])
            load(extras_before)
            raise
        return version

    def _read(self, targets: list[list[torch.Tensor]]) -> tuple[int, bytes]:
        extra = b""

        def copy_slot(slot: int, is_whole: Callable[[], bool]) -> None:
            nonlocal extra
            for source, tensors in zip(self._tensors[slot], targets, strict=True):
                for tensor in tensors:
                    for target, piece in _pieces(tensor, source):
                        target.copy_(piece)
                        if not is_whole():
                            return
            stored = self._extras[slot]
            extra = bytes(stored[8 : 8 + int.from_bytes(stored[:8], "little")])

        with torch.inference_mode():  # Unlike no_grad, it can write to every kind of tensor.
            return self.versions.read(copy_slot), extra


def _arrive(region: Region) -> Weights:
    weights = Weights.__new__(Weights)
    store = weights._store = _Store(region)
    weights._withdraw_name = holder.announce(weights, store.name, region, is_new=False)
    return weights


def _pack(state: State) -> bytes:
    if not state.extras:
        return b""
    try:
        torch.save(state.get_extras(), file := io.BytesIO())
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise TypeError(f"The extra state in source cannot be pickled: {error}") from error
    return file.getvalue()


def _offsets(specs: list[Spec], room: int, text_length: int) -> Iterator[int]:
    """Where each part of each slot starts, and last where the region ends."""
    offset = versions.HEADER_BYTES + text_length
    sizes = [spec.dtype.itemsize * torch.Size(spec.shape).numel() for spec in specs]
    for size in [*sizes, 8 + room] * versions.COUNT:
        yield (offset := memory.libc.round_up(offset, _ALIGNMENT))
        offset += size
    yield offset


def _tensor(storage: torch.UntypedStorage, offset: int, spec: Spec) -> torch.Tensor:
    count, start = torch.Size(spec.shape).numel(), offset // spec.dtype.itemsize
    return memory.view_of(storage, spec.dtype, start, (count,), (1,)).view(spec.shape)


def _pieces(target: torch.Tensor, source: torch.Tensor) -> list[tuple[torch.Tensor, torch.Tensor]]:
    if (count := -(-source.nbytes // _PIECE_BYTES)) <= 1:
        return [(target, source)]
    dim = source.shape.index(max(source.shape))
    return list(zip(target.chunk(count, dim), source.chunk(count, dim), strict=True))
