"""Failures of calls, with the types and the wording that programs know from torch's RPC."""

from __future__ import annotations

import contextlib
import pickle
import re
import sys
import traceback
from typing import Any

from memmap_rpc.errors import BrokenError, MemmapRpcError

_PUBLIC_MODULES = "memmap_rpc.errors", "builtins"
_LONG_TEXT = 200
_UNESCAPED = {"n": "\n", "t": "\t", "\\": "\\"}


class Failure:
    """An exception as a value. It holds no traceback, and so none of the call's arguments."""

    __slots__ = ("keeps_type", "kind", "text")

    def __init__(
        self, text: str, kind: type[BaseException] = RuntimeError, keeps_type: bool = False
    ) -> None:
        """With `keeps_type`, it is raised as `kind` even where torch would raise RuntimeError."""
        self.text, self.kind, self.keeps_type = text, kind, keeps_type

    @classmethod
    def of(
        cls, error: BaseException, kind: type[BaseException] = RuntimeError, where: str = ""
    ) -> Failure:
        """With `where`, the text also has that and the traceback."""
        text = f"{type(error).__name__}: {text_of(error)}"
        if where:
            text = f"On {where}:\n{text}\n{''.join(traceback.format_tb(error.__traceback__))}"
        return cls(text, kind)

    @classmethod
    def kept(cls, error: Exception, where: str) -> Failure:
        """One of the library's own errors, which arrives as its public class."""
        kind = next(k for k in type(error).__mro__ if k.__module__ in _PUBLIC_MODULES)
        return cls(f"On {where}:\n{error}", kind, keeps_type=True)

    @classmethod
    def reported(cls, error: BaseException, where: str) -> Failure:
        """The failure of a user's function, with its traceback. It is printed here too."""
        if not isinstance(error, Exception):  # SystemExit ends the call, not the worker.
            return cls.of(error, where=where)
        try:
            summary = re.sub(r"\\([nt\\])", lambda match: _UNESCAPED[match[1]], repr(error))
        except (Exception, SystemExit):
            summary = type(error).__name__
        if len(summary) > _LONG_TEXT:
            summary = type(error).__name__
        text = f"On {where}:\n{summary}\n{_traceback_of(error)}"
        with contextlib.suppress(OSError, ValueError):
            print(text, file=sys.stderr)
        return cls(text, type(error))

    def exception(self) -> BaseException:
        """An exception of the original type."""
        try:
            return self.kind(_Verbatim(self.text) if issubclass(self.kind, KeyError) else self.text)
        except Exception as error:
            return RuntimeError(
                f"Failed to create original exception type. Error msg was {text_of(error)} "
                f"Original exception on remote side was {self.text}"
            )

    def __reduce__(self) -> tuple[Any, ...]:
        # The text must arrive even if the type cannot, being local or unknown at the other end.
        try:
            return _load_failure, (self.text, pickle.dumps(self.kind), self.keeps_type)
        except Exception:
            return Failure, (self.text,)


class _Verbatim(str):
    """A KeyError shows the repr of its text, which would double each backslash at each worker."""

    __repr__ = str.__str__


def text_of(error: BaseException) -> str:
    """What `str` gives, unless the error's class makes that raise."""
    try:
        return str(error)
    except (Exception, SystemExit):
        return "".join(arg for arg in error.args if type(arg) is str) or "<it has no text>"


def _traceback_of(error: BaseException) -> str:
    """A long text appears once. It may hold another worker's traceback, and that another's."""
    try:
        whole, seen = "".join(traceback.format_exception(error)), set[int]()
    except Exception:  # As for a class whose `__getattr__` raises KeyError.
        return "".join(traceback.format_tb(error.__traceback__))
    each: BaseException | None = error
    while each is not None and id(each) not in seen:
        seen.add(id(each))
        if len(text := text_of(each)) > _LONG_TEXT:
            whole = whole.replace(text, "(see below)", max(whole.count(text) - 1, 0))
        each = each.__cause__ or each.__context__
    return whole


def _load_failure(text: str, kind: bytes, keeps_type: bool) -> Failure:
    try:
        return Failure(text, pickle.loads(kind), keeps_type)
    except Exception:
        return Failure(text)


def as_stock(error: BaseException) -> Exception:
    """Torch's futures keep ValueError and TypeError, and turn all else into RuntimeError."""
    if isinstance(error, MemmapRpcError):
        return Failure(f"{type(error).__name__}: {text_of(error)}", type(error)).exception()  # type: ignore[return-value]
    kind = next((k for k in (ValueError, TypeError) if isinstance(error, k)), RuntimeError)
    return kind(f"{type(error).__name__}: {text_of(error)}")


def timed_out(timeout: float, more: str = "") -> RuntimeError:
    # Torch's wording, because programs tell a timeout from other failures by matching it.
    return RuntimeError(
        f"RPCErr:1:RPC ran for more than set timeout ({round(timeout * 1000)} ms) "
        f"and will now be marked with an error{more and '. '}{more}"
    )


def overdue(worker: str, function: str | None = None, has_started: bool | None = None) -> str:
    state = {None: "had not been answered", True: "was still running", False: "was still queued"}
    return f"The call {f'of {function} ' * bool(function)}on {worker} {state[has_started]}."


def gone(name: str, is_far: bool = False) -> BrokenError:
    more = ", or its host cannot be reached" if is_far else ""
    return BrokenError(f"The call to {name} failed: that process died or shut down{more}.")
