"""Running one function in several new processes, and ending them all whatever happens."""

from __future__ import annotations

import contextlib
import copyreg
import gc
import os
import pickle
import signal
import socket
import sys
import threading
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
from memmap_rpc.errors import BrokenError, ClosedError, PeerError

# Shared tensors stay shared, and plain ones are copied.
_POLICY = Policy(has_carrier=True)
_DIALECT = Dialect(sends_code=True)
_EXIT_SECONDS = 1.0
_CARRIED = 1
_STARTED, _REPORTED, _FAILED = range(3)
_FINISH, _ABORT = b"F", b"A"


class Inherited:
    """An open file that a process inherits as it starts, there as a plain int."""

    def __init__(self, fd: int) -> None:
        self.fd = fd

    def __reduce__(self) -> tuple[Any, ...]:
        return _detach, (reduction.DupFd(self.fd),)


def _detach(duplicate: Any) -> int:
    fd: int = duplicate.detach()
    os.set_inheritable(fd, False)
    return fd


def launch(
    main: Callable[..., None],
    names: Sequence[str],
    args: Sequence[Any],
    timeout: float | None,
    restarts: int = 0,
) -> list[Any]:
    """Run `main(report, rank, *args)` in one process per name, and return what each reports.

    `report(result)` returns once all have reported. A failure ends every process, unless it is
    one of the first `restarts`: see `Supervisor`.
    """
    with Supervisor(main, dict(enumerate(names)), args, timeout, restarts) as supervisor:
        results = supervisor.gather()
        supervisor.release()
    return results


class Supervisor:
    """Starts a process for each rank, and ends them all with its block.

    Once any has called `report.started()`, one other than rank 0 that fails is started again.
    """

    def __init__(
        self,
        main: Callable[..., None],
        names: dict[int, str],
        args: Sequence[Any],
        timeout: float | None,
        restarts: int,
    ) -> None:
        self._main, self._names, self._args, self._restarts = main, names, args, restarts
        self._timeout, self._deadline = timeout, deadlines.after(timeout)
        self._children: dict[int, _Child] = {}
        self._results: dict[_Child, Any] = {}
        self._has_started = self._is_told = False
        self._restarts_no_more = threading.Event()
        self._commander, self._orders = socket.socketpair()

    def __enter__(self) -> Supervisor:
        try:
            forking.start_server(self._main.__module__)
            for rank in self._names:
                self._start(rank)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        with self._commander, self._orders:
            self.end()

    def end(self) -> None:
        children, self._children = self._children, {}
        _end(list(children.values()), _EXIT_SECONDS)

    def keep_serving(self) -> None:
        """Supervise until `finish` or `abort`. The processes end when this returns."""
        try:
            self.gather(until_told=True)
            self._restarts_no_more.set()
            self.release()
        finally:
            self._restarts_no_more.set()
            self.end()

    def finish(self) -> None:
        """From another thread. This waits for any replacement, which needs the group to join."""
        self._commander.send(_FINISH)
        self._restarts_no_more.wait()

    def abort(self) -> None:
        self._commander.send(_ABORT)

    def gather(self, until_told: bool = False) -> list[Any]:
        """What each has reported."""
        while len(self._results) < len(self._children) or (until_told and not self._is_told):
            watched = {child.connection: rank for rank, child in self._children.items()}
            for ready in self._wait(list(watched)):
                if (failure := self._hear(watched[ready])) is not None:
                    self._restart(watched[ready], failure)
        return [self._results[child] for child in self._children.values()]

    def release(self) -> None:
        """Let each process go on from its report, and wait for its end."""
        for child in self._children.values():
            with contextlib.suppress(*ENDED):
                _send(child.connection, dumps(None))
        running = {child.process.sentinel: child for child in self._children.values()}
        self._results.clear()
        while running:
            for sentinel in self._wait(list(running)):
                self._results[child := running.pop(sentinel)] = None
                if (code := child.exit_code()) != 0 and not self._excuses(child, code):
                    raise child.death()

    def _excuses(self, child: _Child, code: int | None) -> bool:
        """One that is killed once all have reported takes a restart, but has nothing left to do."""
        if child is self._children.get(0) or not self._restarts or code is None or code > 0:
            return False
        self._restarts -= 1
        return True

    def _start(self, rank: int) -> None:
        self._children[rank] = child = _Child(self._names[rank])
        child.start(self._main, rank, self._args)

    def _hear(self, rank: int) -> PeerError | None:
        """Take in what a process has said. Returns its failure, if it has failed."""
        child = self._children[rank]
        try:
            while (first := child.connection.poll()) is not None:
                news, value = _load(child.connection, first)
                if news == _FAILED:
                    return PeerError(f"{child.name} failed:\n\n{value}")
                if news == _REPORTED:
                    self._results[child] = value
                self._has_started = True
        except ENDED:
            return child.death()
        return None

    def _restart(self, rank: int, failure: PeerError) -> None:
        if not (rank and self._restarts and self._has_started):
            raise self._cause_of(failure, rank)
        self._restarts -= 1
        print(f"{failure}\nRestarting it. {self._restarts} restarts are left.", file=sys.stderr)
        self._results.pop(child := self._children[rank], None)
        _end([child], 0)
        self._start(rank)

    def _cause_of(self, failure: PeerError, failed: int) -> PeerError:
        """One worker's death makes the others raise. Look for it, since it is the better answer."""
        watched = {each.connection: rank for rank, each in self._children.items() if rank != failed}
        while not isinstance(failure, BrokenError) and (ready := wait(list(watched), 0.05)):  # type: ignore[arg-type]
            for connection in ready:
                if isinstance(other := self._hear(watched[connection]), BrokenError):  # type: ignore[index]
                    return other
        return failure

    def _wait(self, watched: list[Any]) -> list[Any]:
        left = None if self._timeout is None else deadlines.left(self._deadline)
        if self._orders in (ready := wait([*watched, self._orders], left)):
            if self._orders.recv(1) == _ABORT:
                raise ClosedError("The workers were ended.")
            self._is_told = True
        if ready:
            return [each for each in ready if each is not self._orders]
        late = ", ".join(c.name for c in self._children.values() if c not in self._results)
        raise TimeoutError(f"{late} did not finish within {self._timeout:g} s.")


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


def _end(children: list[_Child], patience: float) -> None:
    for child in children:
        child.connection.close()
    processes = [child.process for child in children if child.process is not None]
    deadline = deadlines.after(patience)
    try:
        for process in processes:
            process.join(deadlines.left(deadline))
    finally:
        for process in processes:
            if process.exitcode is None:
                process.kill()
        for process in processes:
            process.join()
            process.close()
        for child in children:
            child.process = None


class Report:
    """How a process tells its supervisor of its progress."""

    def __init__(self, connection: Connection) -> None:
        self._connection, self.is_done = connection, False
        self.released = threading.Event()

    def started(self) -> None:
        _send(self._connection, dumps((_STARTED, None)))

    def __call__(self, result: Any) -> None:
        _flush()
        _send(self._connection, dumps((_REPORTED, result), _DIALECT))
        self.is_done = True
        self.released.wait()


def _run(fd: int, stdout: int, stderr: int, environment: dict[str, str], _: object) -> None:
    """The life of a child."""
    gc.freeze()  # A collection would write to all that the server has imported, and so copy it.
    signal.signal(signal.SIGINT, lambda *_: None)  # Ctrl-C is the parent's to act on.
    for inherited, standard in ((stdout, 1), (stderr, 2)):
        os.dup2(inherited, standard)
        os.close(inherited)
    os.environ.clear()
    os.environ.update(environment)
    # Forked from one server, all workers would otherwise draw the same random numbers.
    torch.default_generator.seed()
    np.random.seed()
    report = Report(connection := Connection(fd))
    try:
        try:
            main, args = _receive(connection)
        finally:
            start_thread("parent watch", _watch_parent, connection, report.released)
        main(report, *args)
    except BaseException:
        if report.is_done:
            raise
        _flush()
        with contextlib.suppress(*ENDED):
            _send(connection, dumps((_FAILED, traceback.format_exc())))
        threading.Event().wait()  # Go on serving until the parent ends us, or the others fail too.


def _watch_parent(connection: Connection, released: threading.Event) -> None:
    with contextlib.suppress(*ENDED):
        while True:
            _receive(connection)
            released.set()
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
