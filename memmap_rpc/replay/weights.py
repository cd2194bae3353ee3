"""`Weights`: the latest version of a model's tensors, for any number of processes.

    0        8        16       24         48
    | length | signal | latest | stamp[3] | description |...| slot 0 | slot 1 | slot 2 |

`latest` is 4 * version + slot, and `stamp[i]` is the version in slot i, or 0 while it is written. A
publisher never writes the latest slot, so its death leaves that readable. It clears a stamp,
copies, sets the stamp and then `latest`. A reader's copy is whole if the stamp outlasts it.

A reader also pins its slot with a shared lock, which publishers avoid but never wait for. If both
spare slots are pinned, the newer is overwritten, so the reader that has waited longest finishes.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from typing import Any

import torch

from memmap_rpc import _memory as memory
from memmap_rpc import _net as net
from memmap_rpc._memory import Futex, Locks, Mutex, Region, fence
from memmap_rpc._util import checks
from memmap_rpc.replay import holder
from memmap_rpc.replay.schema import Path, in_order, is_branch, label, leaves

_SLOTS = 3
_LENGTH, _LATEST, _STAMPS = 0, 2, 3  # In words of 8 bytes.
_SIGNAL_AT, _DESCRIPTION_AT = 8, 48
_FIRST_PIN = 1  # Lock 0 is the publishers'.
_ALIGNMENT = 64
# A publisher that is killed after its last store wakes nobody, so sleepers look this often.
_LOOK_SECONDS = 5.0

_Spec = tuple[Path, torch.dtype, tuple[int, ...]]


class Weights:
    """Whole versions of a Module, state_dict or TensorDict, with buffers. `source` is version 1.

    Send it as an argument of an RPC, of `spawn` or of multiprocessing. Any thread of any holder may
    publish or pull. A `name` lets other processes of this user `attach` while any holder lives.
    """

    _KIND = "Weights"
    __deepcopy__ = holder.refuse_copy

    def __init__(self, source: Any, *, name: str | None = None) -> None:
        specs = [_spec(path, value) for path, value in leaves(_tree(source, "source"))]
        if not specs:
            raise ValueError("source has no tensors in it.")
        fields = [[path, str(dtype).removeprefix("torch."), shape] for path, dtype, shape in specs]
        text = json.dumps({"name": net.checked_name(name), "fields": fields}).encode()
        *_, size = _offsets(specs, len(text))
        region = memory.pool.zeros(size)
        region.view()[:8].cast("q")[_LENGTH] = len(text)
        region.view()[_DESCRIPTION_AT : _DESCRIPTION_AT + len(text)] = text
        self._open(region)
        self.publish(source)
        holder.announce(self, name, region, is_new=True)

    @classmethod
    def attach(cls, name: str, *, timeout: float = 30) -> Weights:
        """Join the weights with this name, waiting up to `timeout` for them."""
        return _arrive(net.find(cls._KIND, name, checks.seconds(timeout)))

    @property
    def version(self) -> int:
        """The latest version that was published whole."""
        return self._words[_LATEST] // 4

    def publish(self, source: Any) -> int:
        """Copy `source` in as a new version, and return that. It never waits for a reader."""
        tensors = self._matching(_tree(source, "source"), "source")
        return self._publishing.run(lambda: self._write(tensors))

    def pull(self, into: Any, *, newer_than: int = 0, timeout: float | None = 0) -> int:
        """Copy the latest version into the tensors of `into`, if it is above `newer_than`.

        Waits up to `timeout` seconds for such a version, or for ever with None. Returns the version
        that `into` holds: the one copied, or else `newer_than`.
        """
        if self._words[_LATEST] // 4 <= newer_than and not self._await(newer_than, timeout):
            return newer_than
        tree = _tree(into, "into")
        version = self._read(self._matching(tree, "into"))
        if isinstance(into, torch.nn.Module):
            own = set(map(id, (*into.parameters(), *into.buffers())))
            if not own.issuperset(map(id, tree.values())):  # Extra state, or a hook's copies.
                into.load_state_dict(tree)
        return version

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (holder.portable(self, self._region),)

    def _open(self, region: Region) -> str | None:
        """Returns the name."""
        self._region = region
        self._words = region.view()[:_DESCRIPTION_AT].cast("q")
        text = bytes(region.view()[_DESCRIPTION_AT:][: self._words[_LENGTH]])
        description = json.loads(text)
        self._specs = [
            (tuple(path), getattr(torch, dtype), tuple(shape))
            for path, dtype, shape in description["fields"]
        ]
        self._paths = [path for path, _, _ in self._specs]
        offsets = _offsets(self._specs, len(text))
        storage = memory.storage_over(region, memory.Role.SHARED)
        with torch.inference_mode(False):
            self._slots = [
                [_tensor(storage, next(offsets), *spec[1:]) for spec in self._specs]
                for _ in range(_SLOTS)
            ]
        self._publishing = Mutex(region)
        self._signal = Futex(region, _SIGNAL_AT)
        name: str | None = description["name"]
        return name

    def _write(self, tensors: list[torch.Tensor]) -> int:
        words = self._words
        version, current = divmod(words[_LATEST], 4)
        slot = self._spare_slot(current)
        words[_STAMPS + slot] = 0
        fence()
        _copy(self._slots[slot], tensors)
        fence()
        words[_STAMPS + slot] = version + 1
        fence()
        words[_LATEST] = 4 * (version + 1) + slot
        self._signal.wake_all()
        return version + 1

    def _read(self, tensors: list[torch.Tensor]) -> int:
        words, pins = self._words, Locks(self._region)
        while True:
            version, slot = divmod(words[_LATEST], 4)
            try:
                pins.share(_FIRST_PIN + slot)
                fence()
                if words[_STAMPS + slot] == version:
                    _copy(tensors, self._slots[slot])
                    fence()
                    if words[_STAMPS + slot] == version:
                        return version
            finally:
                pins.release(_FIRST_PIN + slot)

    def _spare_slot(self, current: int) -> int:
        def preference(slot: int) -> tuple[bool, int]:
            return not self._publishing.is_held_by_another(_FIRST_PIN + slot), stamps[slot]

        stamps = self._words[_STAMPS:]
        return max((slot for slot in range(_SLOTS) if slot != current), key=preference)

    def _await(self, newer_than: int, timeout: float | None) -> bool:
        if timeout == 0:
            return False
        seconds = checks.seconds(timeout)
        deadline = time.monotonic() + (float("inf") if seconds is None else seconds)
        while True:
            seen = self._signal.read()
            fence()
            if self.version > newer_than:
                return True
            if (remaining := deadline - time.monotonic()) <= 0:
                return False
            self._signal.wait(seen, min(remaining, _LOOK_SECONDS))

    def _matching(self, tree: Any, what: str) -> list[torch.Tensor]:
        tensors = in_order(tree, self._paths, what)
        for tensor, spec in zip(tensors, self._specs, strict=True):
            if (found := _spec(spec[0], tensor)) != spec:
                raise ValueError(
                    f"{label(spec[0])} in {what} is {found[1]} of shape {found[2]}, and must be "
                    f"{spec[1]} of shape {spec[2]}."
                )
        return tensors


def _arrive(region: Region) -> Weights:
    weights = Weights.__new__(Weights)
    holder.announce(weights, weights._open(region), region, is_new=False)
    return weights


def _tree(source: Any, what: str) -> dict[str, Any]:
    """A flat dict with dotted keys, so that a Module, its state_dict and its TensorDict agree."""
    if isinstance(source, torch.nn.Module):
        source = source.state_dict(keep_vars=True)
    elif not is_branch(source):
        raise TypeError(
            f"{what} must be a Module, dict or TensorDict, not {type(source).__name__}."
        )
    flat = [(".".join(path), value) for path, value in leaves(source)]
    if len(tree := dict(flat)) < len(flat):
        raise ValueError(f"{what} has two keys that are the same when joined with dots.")
    return tree


def _spec(path: Path, value: Any) -> _Spec:
    if (
        not isinstance(value, torch.Tensor)
        or value.layout is not torch.strided
        or value.is_quantized
        or value.is_meta
    ):
        raise TypeError(f"{label(path)} must be a dense tensor with data, not {value!r:.60}.")
    return path, value.dtype, tuple(value.shape)


def _offsets(specs: list[_Spec], text_length: int) -> Iterator[int]:
    """Where each tensor of each slot starts, and last where the region ends."""
    offset = _DESCRIPTION_AT + text_length
    for _, dtype, shape in specs * _SLOTS:
        yield (offset := memory.libc.round_up(offset, _ALIGNMENT))
        offset += dtype.itemsize * torch.Size(shape).numel()
    yield offset


def _tensor(
    storage: torch.UntypedStorage, offset: int, dtype: torch.dtype, shape: tuple[int, ...]
) -> torch.Tensor:
    count = torch.Size(shape).numel()
    return memory.view_of(storage, dtype, offset // dtype.itemsize, (count,), (1,)).view(shape)


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    with torch.no_grad():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)
