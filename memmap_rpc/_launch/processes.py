"""Running one function in several new processes, and ending them all whatever happens."""

from __future__ import annotations

import contextlib
import copyreg
import os
import pickle
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Callable, Sequence
from multiprocessing import reduction
from multiprocessing.connection import wait
from typing import Any

import numpy as np
import torch

from memmap_rpc._codec import Delivery, Dialect, Encoded, Policy, dumps, pack
from memmap_rpc._net import ENDED, Connection
from memmap_rpc._util import deadlines, forking
from memmap_rpc._util.threads import start_thread
from memmap_rpc.errors import BrokenError, PeerError

# Shared tensors stay shared, and plain ones are copied.
_POLICY = Policy(has_carrier=True)
_DIALECT = Dialect(sends_code=True)
_EXIT_SECONDS = 1.0
_CARRIED = 1

Report = Callable[[Any], None]


class Inherited:
    """An open file that a process inherits as it starts, there as a plain int."""

    def __init__(self, fd: int) -> None:
        self._fd = fd

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (reduction.DupFd(self._fd),)


def _detach(duplicate: Any) -> int:
    fd: int = duplicate.detach()
    os.set_inheritable(fd, False)
    return fd


def launch(
    main: Callable[..., None], names: Sequence[str], args: Sequence[Any], timeout: float | None
) -> list[Any]:
    """Run `main(report, rank, *args)` in one process per name, and return what each reports.

    `report(result)` returns once all have reported. The first failure ends every process.
    """
    deadline = None if timeout is None else time.monotonic() + timeout
    forking.start_server(main.__module__)
    children: list[_Child] = []
    try:
        for rank, name in enumerate(names):
            children.append(_Child(name))
            children[-1].start(main, rank, args)
        results = _gather(children, deadline, timeout)
        for child in children:
            with contextlib.suppress(*ENDED):
                _send(child.connection, dumps(None))
        running = {child.process.sentinel: child for child in children}
        while running:
            for sentinel in _wait(running, deadline, timeout):
                if (child := running.pop(sentinel)).exit_code() != 0:
                    raise child.death()
        return results
    finally:
        _end(children)


class _Cargo:
    """Pickles a value while a process starts: only then can locks and queues be pickled."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __reduce__(self) -> tuple[Any, ...]:
        reducers = {**copyreg.dispatch_table, **vars(reduction.ForkingPickler)["_extra_reducers"]}
        self.encoded = dumps(self._value, _DIALECT._replace(dispatch_table=reducers))
        return tuple, ()


class _Child:
    def __init__(self, name: str) -> None:
        self.name = name
        ours, self._theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.connection = Connection(ours.detach())
        self.connection.open()
        self.process: Any = None

    def start(self, main: Callable[..., None], rank: int, args: Sequence[Any]) -> None:
        cargo = _Cargo((main, (rank, *args)))
        # The fork server's own environment and output are those of the day that it started.
        inherited = [Inherited(fd) for fd in (self._theirs.fileno(), 1, 2)]
        process = forking.Process(
            target=_run, args=(*inherited, dict(os.environ), cargo), name=self.name
        )
        with self._theirs:
            process.start()
        self.process = process
        with contextlib.suppress(*ENDED):  # It died, which `_gather` reports.
            _send(self.connection, cargo.encoded)

    def exit_code(self) -> int | None:
        self.process.join(_EXIT_SECONDS)
        code: int | None = self.process.exitcode
        return code

    def death(self) -> PeerError:
        code = self.exit_code()
        if code is not None and code < 0:
            names = {known.value: known.name for known in signal.Signals}
            return BrokenError(f"{self.name} was killed by {names.get(-code, f'signal {-code}')}.")
        return BrokenError(f"{self.name} exited too early, with code {code}.")


def _gather(children: list[_Child], deadline: float | None, timeout: float | None) -> list[Any]:
    connections = {child.connection: child for child in children}
    results: dict[_Child, Any] = {}
    failure: PeerError | None = None
    while len(results) < len(children):
        if failure is None:
            ready = _wait(connections, deadline, timeout, skip=results)
        # One worker's death makes the others raise. Look for it, since it is the better answer.
        elif not (ready := wait(connections, 0.05)):  # type: ignore[arg-type]
            break
        for connection in ready:
            child = connections[connection]
            try:
                if (first := connection.poll()) is None:
                    continue
                succeeded, results[child] = _load(connection, first)
            except ENDED:
                raise child.death() from None
            if not succeeded and failure is None:
                failure = PeerError(f"{child.name} failed:\n\n{results[child]}")
    if failure is not None:
        raise failure
    return [results[child] for child in children]


def _wait(
    children: dict[Any, _Child], deadline: float | None, timeout: float | None, skip: Any = ()
) -> list[Any]:
    left = None if deadline is None else max(0.0, deadline - time.monotonic())
    if ready := wait(children, left):
        return ready
    late = ", ".join(child.name for child in children.values() if child not in skip)
    raise TimeoutError(f"{late} did not finish within {timeout:g} s.")


def _end(children: list[_Child]) -> None:
    for child in children:
        child.connection.close()
    processes = [child.process for child in children if child.process is not None]
    deadline = time.monotonic() + _EXIT_SECONDS
    try:
        for process in processes:
            process.join(max(0.0, deadline - time.monotonic()))
    finally:
        for process in processes:
            if process.exitcode is None:
                process.kill()
        for process in processes:
            process.join()
            process.close()


def _run(fd: int, stdout: int, stderr: int, environment: dict[str, str], _: object) -> None:
    """The life of a child."""
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the parent's to act on.
    for inherited, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(inherited, standard)
        os.close(inherited)
    os.environ.clear()
    os.environ.update(environment)
    # Forked from one server, all workers would otherwise draw the same random numbers.
    torch.default_generator.seed()
    np.random.seed()
    connection, all_reported = Connection(fd), threading.Event()
    reported = False

    def report(result: Any) -> None:
        nonlocal reported
        _flush()
        _send(connection, dumps((True, result), _DIALECT))
        reported = True
        all_reported.wait()

    try:
        try:
            main, args = _receive(connection)
        finally:
            start_thread("parent watch", _watch_parent, connection, all_reported)
        main(report, *args)
    except BaseException:
        if reported:
            raise
        with contextlib.suppress(*ENDED):
            _send(connection, dumps((False, traceback.format_exc())))
        threading.Event().wait()  # Go on serving until the parent ends us, or the others fail too.


def _watch_parent(connection: Connection, all_reported: threading.Event) -> None:
    with contextlib.suppress(*ENDED):
        while True:
            _receive(connection)
            all_reported.set()
    _flush()
    os.kill(os.getpid(), signal.SIGKILL)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError, AttributeError):
            stream.flush()


def _send(connection: Connection, encoded: Encoded) -> None:
    """The tensors that a message cannot take go before it, as a plain pickle."""
    message = pack(encoded, _POLICY)
    if message.carried:
        rest = pack(Encoded(pickle.dumps(message.carried)), Policy())
        rest.kind = _CARRIED
        connection.send(rest, deadlines.NEVER)
    connection.send(message, deadlines.NEVER)


def _load(connection: Connection, first: Delivery) -> Any:
    if first.kind != _CARRIED:
        return first.load()
    return connection.receive(deadlines.NEVER).load(first.load())


def _receive(connection: Connection) -> Any:
    return _load(connection, connection.receive(deadlines.NEVER))
