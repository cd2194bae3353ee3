"""Runtimes that stand alone, with no torch RPC: in this process, or each in one of its own."""

import contextlib
import gc
import secrets
import time

import torch
from harness import CONTEXT, DEADLINE, processes

from memmap_rpc._codec import encode, pack
from memmap_rpc._runtime import Frontend, Runtime, choose_as_run_says
from memmap_rpc._util import deadlines

here = {}  # The runtime of a process that `workers` started.


class BareFrontend(Frontend):
    def __init__(self, name):
        self.where = name

    def default_timeout(self):
        return DEADLINE


@contextlib.contextmanager
def runtime(name):
    choose_as_run_says()  # An earlier test in this process may have left other settings.
    started = Runtime(name, f"memmap_rpc/test/{secrets.token_hex(8)}/", BareFrontend(name))
    started.start()
    try:
        yield started
    finally:
        started.close(deadlines.after(5))


@contextlib.contextmanager
def workers(caller):
    """Gives a function that starts a worker, and returns its process and its Peer."""
    with processes() as start:

        def new_worker(name):
            ours, theirs = CONTEXT.Pipe()
            process = start(_serve, name, theirs)
            assert ours.poll(DEADLINE)
            return process, caller.peer(ours.recv(), name)

        yield new_worker


def _serve(name, pipe):
    torch.set_num_threads(1)
    gc.disable()  # Nothing that the runtime holds may wait for the collector.
    with runtime(name) as here["runtime"]:
        pipe.send(here["runtime"].address)
        time.sleep(2 * DEADLINE)


def _sender(method):
    def send(peer, func, *args, timeout=DEADLINE):
        frontend = peer.runtime.frontend
        encoded = encode((func, args, {}), frontend.dialect)
        return getattr(peer, method)(pack(encoded, peer.for_arguments), encoded.refs, timeout)

    return send


call, submit, remote = map(_sender, ("call", "submit", "remote"))
WAYS = (
    call,
    lambda *args, **options: submit(*args, **options).wait(),
    lambda *args, timeout=DEADLINE: remote(*args, timeout=timeout).to_here(timeout),
)
