"""The same calls on memmap_rpc, Ray and torch.multiprocessing, and on the limit.

Each call sends its argument to another process, which reads all of it.
"""

import contextlib
import functools
import os
import socket
import warnings

import torch
import torch.multiprocessing as mp
from torch.distributed import rpc

import memmap_rpc
from memmap_rpc._bench.cases import checksum, expected_checksum, pattern
from memmap_rpc._bench.timing import Step, in_turns
from memmap_rpc._memory import libc

SIZES = (256, 4 << 10, 1 << 20, 16 << 20, 64 << 20)
LIMITS_FROM = 16 << 20


def read(value):
    return value if isinstance(value, int) else checksum(torch.as_tensor(value))


def empty(call):
    return lambda: Step(lambda number, _: call(number), lambda number: number)


def fresh(call, size):
    """A new tensor for each call."""
    source = pattern(size)

    def prepare(number):
        tensor = source.clone()
        tensor[0] = number
        return tensor

    return lambda: Step(lambda _, x: call(x), functools.partial(expected_checksum, size), prepare)


def again(call, size, argument):
    """One argument that holds `pattern(size)`, sent again and again."""
    return lambda: Step(lambda *_: call(argument), lambda _: expected_checksum(size, 0))


def over_memmap_rpc(value):
    return rpc.rpc_sync(1, read, (value,))


@contextlib.contextmanager
def ray_reader():
    os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_ZERO_COPY_TORCH_TENSORS="1")
    import ray

    @ray.remote
    class Reader:
        def __init__(self):
            torch.set_num_threads(1)
            warnings.simplefilter("ignore")  # Ray's arrays are read-only, and are only read.

        def read(self, value):
            return read(value)

    ray.init(num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1", log_to_driver=False)
    try:
        yield Reader.remote()
    finally:
        ray.shutdown()


@contextlib.contextmanager
def server(serve, ours, theirs):
    process = mp.get_context("forkserver").Process(target=serve, args=(theirs,), daemon=True)
    process.start()
    with ours:
        yield ours
        process.kill()


def serve_pipe(pipe):
    torch.set_num_threads(1)
    while True:
        pipe.send(read(pipe.recv()))


def serve_socket(sock):
    while data := sock.recv(8):
        sock.send(data)


def copy_and_read(warm, tensor):
    libc.copy(warm.data_ptr(), tensor.data_ptr(), tensor.nbytes)
    return checksum(warm)


def compare(rank, seconds):
    if rank:
        return None
    sockets = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with (
        server(serve_pipe, *mp.Pipe()) as pipe,
        server(serve_socket, *sockets) as sock,
        ray_reader() as reader,
    ):
        from ray import get, put

        def over_ray(value):
            return get(reader.read.remote(value))

        def over_pipe(value):
            pipe.send(value)
            return pipe.recv()

        def over_socket(number):
            sock.send(number.to_bytes(8, "little"))
            return int.from_bytes(sock.recv(8), "little")

        calls = {"memmap_rpc": over_memmap_rpc, "torch.multiprocessing": over_pipe, "Ray": over_ray}
        builders = {name: empty(call) for name, call in calls.items()}
        builders["limit: blocking socket"] = empty(over_socket)
        rows = list(in_turns("call", "empty", 0, builders, seconds))
        for size in SIZES:
            new = {name: fresh(call, size) for name, call in calls.items()}
            new["Ray, NumPy"] = fresh(lambda tensor: over_ray(tensor.numpy()), size)
            old = {
                "memmap_rpc": again(over_memmap_rpc, size, memmap_rpc.share(pattern(size))),
                "torch.multiprocessing": again(over_pipe, size, pattern(size).share_memory_()),
                "Ray, put once": again(over_ray, size, put(pattern(size).numpy())),
            }
            if size >= LIMITS_FROM:
                new["limit: copy, read"] = fresh(
                    functools.partial(copy_and_read, pattern(size)), size
                )
                old["limit: read alone"] = again(checksum, size, pattern(size))
            rows += in_turns("send", "fresh", size, new, seconds)
            rows += in_turns("send", "again", size, old, seconds)
    return rows


def run(seconds):
    return memmap_rpc.spawn(compare, 2, (seconds,))[0]
