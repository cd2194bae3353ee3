"""Fields that are not stored, but computed from a step's neighbours when it is sampled."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from memmap_rpc._util import checks
from memmap_rpc.replay.fields import Array, Field, Path, TextField, label
from memmap_rpc.replay.schema import Branch, Schema

_MAX_STEPS = 2**16


@dataclasses.dataclass(frozen=True)
class Stack:
    """The last `n` values of a field, oldest first, along a new dimension after the batch.

    Before the episode's start, its first value is repeated. With `ahead`, it is the stack of so
    many steps later, or of `final` if the episode ends sooner.
    """

    field: str | Path
    n: int
    ahead: int = 0

    def __post_init__(self) -> None:
        vars(self)["n"] = checks.whole("n", self.n, 1, _MAX_STEPS)
        vars(self)["ahead"] = checks.whole("ahead", self.ahead, 0, _MAX_STEPS)


@dataclasses.dataclass(frozen=True)
class NStep:
    """The discounted sum of a field over m = min(`n`, steps left) steps, as "return".

    Beside it, "discount" is gamma ** m, or 0 if those steps reach a termination.
    """

    field: str | Path
    n: int
    gamma: float

    def __post_init__(self) -> None:
        vars(self)["n"] = checks.whole("n", self.n, 1, _MAX_STEPS)
        vars(self)["gamma"] = checks.real("gamma", self.gamma)
        if self.gamma > 1:
            raise ValueError(f"gamma must be from 0 to 1, not {self.gamma}.")


def rules_to_json(derived: Mapping[str, Stack | NStep]) -> dict[str, Any]:
    return {name: [type(rule).__name__, vars(rule)] for name, rule in derived.items()}


def rules_from_json(data: dict[str, Any]) -> dict[str, Stack | NStep]:
    kinds: dict[str, type[Stack | NStep]] = {"Stack": Stack, "NStep": NStep}
    return {name: kinds[kind](**arguments) for name, (kind, arguments) in data.items()}


class _Sum(NamedTuple):
    position: int  # Among the outputs, of the rewards. Their number follows.
    reward: Field
    powers: Array
    discounts: Array  # By the number of rewards, where 0 stands for a termination.


class Plan:
    """What a sample consists of: its schema, and the spans and outputs that `Gatherer` takes."""

    def __init__(self, stored: Schema, derived: Any, capacity: int) -> None:
        if not isinstance(derived, Mapping):
            raise TypeError(f"derived must be a dict of Stack and NStep, not {derived!r:.60}.")
        if derived and stored.branches[0].batch:
            raise ValueError("With derived fields, the example must have no batch dimensions.")
        self.spans: list[tuple[int, int]] = []
        self.outputs: list[tuple[int | None, int | None]]
        self.outputs = [(index, None) for index in range(len(stored.fields))]
        self.final_paths: set[Path] = set()  # What is read after an episode's last step.
        self._stored, self._sums = stored, list[_Sum]()
        self._fields, self._branches = stored.fields.copy(), stored.branches.copy()
        for name, rule in derived.items():
            path, indices = self._sources(name, rule, capacity)
            if isinstance(rule, Stack):
                self._add_stack(name, rule, path, indices)
            else:
                self._add_sum(name, rule, path, indices[0])
        self.schema = Schema(self._fields, self._branches)

    def _sources(self, name: Any, rule: Any, capacity: int) -> tuple[Path, list[int]]:
        """The path that a rule names, and the stored fields at or below it."""
        stored = self._stored
        if not (isinstance(name, str) and isinstance(rule, Stack | NStep)):
            raise TypeError(f"derived maps names to a Stack or an NStep, not {name!r} to {rule!r}.")
        if (name,) in stored.paths + [branch.path for branch in stored.branches]:
            raise ValueError(f"{name!r} is both in the example and derived. Rename one of them.")
        path = tuple(rule.field) if isinstance(rule.field, tuple | list) else (rule.field,)
        indices = [i for i, own in enumerate(stored.paths) if own[: len(path)] == path]
        if not (path and indices):
            raise KeyError(f"{name!r} derives from {label(path)}, which the example lacks.")
        if any(isinstance(stored.fields[index], TextField) for index in indices):
            raise TypeError(f"{name!r} cannot derive from {label(path)}, which holds Text.")
        if max(rule.n, getattr(rule, "ahead", 0) + 1) > capacity:
            raise ValueError(f"{name!r} spans more steps than the capacity of {capacity}.")
        return path, indices

    def _add_stack(self, name: str, rule: Stack, path: Path, indices: list[int]) -> None:
        for own, batch, names in self._stored.branches:
            if own[: len(path)] == path:
                lead = () if batch is None else ((rule.n, *batch), (None, *names))
                self._branches.append(Branch((name, *own[len(path) :]), *lead))
        for index in indices:
            field = self._stored.fields[index]
            renamed = (name, *field.path[len(path) :])
            self._fields.append(Field(renamed, field.dtype, (rule.n, *field.shape)))
            self.outputs.append((index, len(self.spans)))
            if rule.ahead:
                self.final_paths.add(field.path)
        self.spans.append((rule.n, rule.ahead))

    def _add_sum(self, name: str, rule: NStep, path: Path, index: int) -> None:
        reward = self._stored.fields[index]
        if reward.path != path or reward.dtype.is_complex:
            raise TypeError(f"{name!r} must sum one field of real numbers, unlike {label(path)}.")
        dtype = torch.float64 if reward.dtype is torch.float64 else torch.float32
        self._branches.append(Branch((name,)))
        self._fields.append(Field((name, "return"), dtype, reward.shape))
        self._fields.append(discount := Field((name, "discount"), dtype, (1,) * len(reward.shape)))
        powers = rule.gamma ** np.arange(rule.n + 1.0)
        discounts = np.array([0, *powers[1:]], discount.stored).reshape(-1, *discount.shape)
        self._sums.append(_Sum(len(self.outputs), reward, powers[:-1], discounts))
        self.outputs += [(index, len(self.spans)), (None, len(self.spans))]
        self.spans.append((rule.n, -1))

    def direct(self, targets: list[Array]) -> list[Array | None]:
        """Those of a sample's arrays that can be gathered into as they are."""
        computed = {each.position + offset for each in self._sums for offset in (0, 1)}
        return [None if position in computed else array for position, array in enumerate(targets)]

    def finish(self, arrays: list[Array], targets: list[Array] | None = None) -> list[Array]:
        """Turn gathered rewards into returns. Now the arrays are those of the schema's fields."""
        for position, reward, powers, discounts in self._sums:
            rewards, counts = arrays[position : position + 2]
            if not reward.is_native:
                rewards = reward.value_of(rewards).double().numpy()
            sums = np.moveaxis(rewards, counts.ndim, -1) @ powers
            arrays[position] = sums.astype(discounts.dtype)
            arrays[position + 1] = discounts.take(counts, 0)
            if targets is not None:
                targets[position][...], targets[position + 1][...] = arrays[position : position + 2]
        return arrays
