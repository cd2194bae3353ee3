"""The library's own threads, and which of the process's threads are only waiting."""

from __future__ import annotations

import dis
import os
import re
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

# The ids of threads that are in the library's compiled code, and at work on no tensor.
resting: set[int] = set()
os.register_at_fork(after_in_child=resting.clear)

# What the standard library, ZeroMQ and torch's RPC name their functions that block.
_WAITS = re.compile(
    "_accept|_?read|acquire|get|input|join|poll|proxy|readline|receive|recv|select|sleep"
)
# Elsewhere, `wait` may be that of a collective, which writes to tensors meanwhile.
_PLAIN_WAITERS = ("memmap_rpc.", "torch.distributed.rpc", "torch.futures")
_CALLS = "PRECALL", "CALL", "CALL_KW", "CALL_METHOD", "CALL_FUNCTION", "CALL_FUNCTION_KW"
# Whether an instruction is a wait, by its code and its offset there.
verdicts: dict[tuple[CodeType, int], bool] = {}
_MAX_VERDICTS = 4096


def start_thread(role: str, target: Callable[..., object], *args: Any) -> threading.Thread:
    """Raises RuntimeError if the process can have no more threads."""
    if sys.is_finalizing():  # Before Python 3.12, `start` would then wait for ever.
        raise RuntimeError("No thread can start while the interpreter exits.")
    thread = threading.Thread(target=target, args=args, name=f"memmap_rpc {role}", daemon=True)
    thread.start()
    return thread


def judge_threads(frames: dict[int, FrameType]) -> None:
    """Add to `verdicts` the instruction that each thread is at."""
    if len(verdicts) > _MAX_VERDICTS:
        verdicts.clear()
    own = threading.get_ident()
    for thread, frame in frames.items():
        place = frame.f_code, frame.f_lasti
        if thread != own and thread not in resting and place not in verdicts:
            verdicts[place] = _is_wait(
                _callee_at(*place) or "", frame.f_globals.get("__name__", "")
            )


def _is_wait(name: str, module: str) -> bool:
    if name.startswith("wait"):
        return module.startswith(_PLAIN_WAITERS) or module.split(".")[0] in sys.stdlib_module_names
    return _WAITS.fullmatch(name) is not None


def _callee_at(code: CodeType, offset: int) -> str | None:
    """The name by which the instruction at `offset` calls a function, if it does."""
    *before, call = (each for each in dis.get_instructions(code) if each.offset <= offset)
    if call.opname not in _CALLS:
        return None
    if before[-1].opname == "PRECALL":
        before.pop()
    # Going backward, the arguments end where the stack is one item higher for each of them.
    arguments = (call.arg or 0) + call.opname.endswith("_KW")
    for instruction in reversed(before):
        if arguments < 0 or instruction.opcode in (*dis.hasjrel, *dis.hasjabs):
            break
        if arguments:
            arguments -= dis.stack_effect(instruction.opcode, instruction.arg)
        elif instruction.opname != "PUSH_NULL":
            return str(instruction.argval) if instruction.opname.startswith("LOAD_") else None
    return None
