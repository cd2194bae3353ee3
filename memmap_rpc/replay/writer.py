"""Writers, which add the steps of episodes, and link each to the one before it."""

from __future__ import annotations

import contextlib
from typing import Any, NoReturn

import numpy as np
import torch

from memmap_rpc._util import checks
from memmap_rpc.errors import Stopped
from memmap_rpc.replay import priorities, vector_env
from memmap_rpc.replay.appending import FINAL, LAST, STEP, TERMINAL
from memmap_rpc.replay.holder import never_traced
from memmap_rpc.replay.table import Table


class Writer:
    """Adds the steps of one environment. `ReplayBuffer.writer` makes it, for one thread to use."""

    def __init__(self, table: Table) -> None:
        self._table = table
        self._previous: Any = -1  # The key of the unfinished episode's last step.

    @never_traced
    def add(
        self,
        step: Any,
        *,
        terminated: Any = False,
        truncated: Any = False,
        final: Any = None,
        priority: Any = None,
        timeout: float | None = None,
    ) -> Any:
        """Add what was seen, what was done and the reward that followed. Returns the step's key.

        Args:
            final: What was seen after this step. It is read only if the episode ends here, and
                only for a Stack that looks ahead.
        """
        return self._add(step, terminated, truncated, final, priority, timeout)

    def __reduce__(self) -> NoReturn:
        raise TypeError("A writer cannot be sent or copied. Send its buffer, and make one there.")

    def _add(
        self, step: Any, terminated: Any, truncated: Any, final: Any, priority: Any, timeout: Any
    ) -> Any:
        description, appender = self._table.description, self._table.appender
        is_last = vector_env.flag("truncated", truncated)
        kind = TERMINAL if vector_env.flag("terminated", terminated) else LAST if is_last else STEP
        values = description.schema.values(step, "The step")
        leaf = None if priority is None else priorities.leaf(description, priority)
        last = self._final_row(final) if kind != STEP and description.plan.final_paths else None
        key = appender.one(values, leaf, timeout, self._previous, kind)
        self._previous = key if kind == STEP else -1
        if last is not None:
            self._add_final(last, key, timeout)
        return key

    def _add_final(self, row: list[Any], key: int, timeout: float | None) -> None:
        with contextlib.suppress(Stopped):  # The step is in, so it is the next call that raises.
            self._table.appender.one(row, None, timeout, key, FINAL)

    def _final_row(self, final: Any) -> list[Any]:
        """Checked values of the fields that a Stack reads ahead, and None for the others."""
        description = self._table.description
        schema, needed = description.schema, description.plan.final_paths
        what = "The episode ends, and final"
        found = {} if final is None else schema.leaves(final, "final")
        values = schema.in_order(found, what, needed & schema.required)
        return [
            field.as_input(field.checked(value)) if field.path in needed else None
            for field, value in zip(schema.fields, values, strict=True)
        ]


class VectorWriter(Writer):
    """Takes one step of each of several environments at once, and returns a tensor of keys."""

    def __init__(self, table: Table, envs: Any, autoreset: Any) -> None:
        super().__init__(table)
        self._envs = checks.whole("envs", getattr(envs, "num_envs", envs), 1)
        self._resets_in_next_step = vector_env.resets_in_next_step(envs, autoreset)
        self._previous = np.full(self._envs, -1)
        self._is_step = np.ones(self._envs, bool)  # False where the next row is only a reset.

    def _add(
        self, step: Any, terminated: Any, truncated: Any, final: Any, priority: Any, timeout: Any
    ) -> torch.Tensor:
        description, appender = self._table.description, self._table.appender
        schema, envs, is_step = description.schema, self._envs, self._is_step
        kinds = np.full(envs, STEP, np.uint8)
        kinds[vector_env.flags("truncated", truncated, envs)] = LAST
        kinds[vector_env.flags("terminated", terminated, envs)] = TERMINAL
        ends = (kinds != STEP) & is_step
        values, previous = vector_env.values(schema, step, envs), self._previous
        leaves = None if priority is None else priorities.leaves(description, priority, envs)
        lasts = {
            env: self._final_row(vector_env.part_of(schema, final, env, envs))
            for env in (ends.nonzero()[0] if description.plan.final_paths else ())
        }
        if not is_step.all():
            values = [
                field.as_input(field.checked(value, (envs,))[is_step])
                for field, value in zip(schema.fields, values, strict=True)
            ]
            previous, kinds = previous[is_step], kinds[is_step]
            leaves = None if leaves is None else leaves[is_step]
        keys = np.full(envs, -1)
        keys[is_step] = appender.many(values, lambda _: leaves, timeout, previous, kinds)
        self._previous = np.where(ends, -1, keys)
        if self._resets_in_next_step:
            self._is_step = ~ends
        for env, last in lasts.items():
            self._add_final(last, keys[env], timeout)
        return torch.from_numpy(keys)
