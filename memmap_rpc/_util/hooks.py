"""Replacing a function of another library, and putting it back."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


class Hook:
    """`stock` is always the original. The replacement stays until its last user has removed it."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self.stock: Any = getattr(owner, name, None)
        self._users: set[object] = set()

    def install(self, replacement: Callable[..., Any], user: object = None) -> None:
        if not self._users:
            self._saved = vars(self._owner).get(self._name)  # None for a method of an instance.
            self.stock = getattr(self._owner, self._name)
            setattr(self._owner, self._name, replacement)
        self._users.add(user)

    def remove(self, user: object = None) -> None:
        if self._users == {user}:
            if self._saved is None:
                delattr(self._owner, self._name)
            else:
                setattr(self._owner, self._name, self._saved)
        self._users.discard(user)
