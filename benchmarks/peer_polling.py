"""Calls on the two peers that poll, iceoryx2 and Ray's Compiled Graphs, beside memmap_rpc.

A polling server keeps a core busy, so each contender runs only during its own turn.
"""

import contextlib
import ctypes
import multiprocessing
import secrets
from functools import partial

import torch
from peer_calls import SIZES, empty, fresh, over_memmap_rpc, ray_reader, read

import memmap_rpc
from memmap_rpc import rpc
from memmap_rpc._bench.cases import checksum
from memmap_rpc._bench.timing import in_turns


def iceoryx2_service(name, size):
    """For numbers if `size` is 0, and else for that many bytes. Returns the node too."""
    import iceoryx2 as iox2

    iox2.set_log_level(iox2.LogLevel.Error)
    node = iox2.NodeBuilder.new().create(iox2.ServiceType.Ipc)
    request = iox2.Slice[ctypes.c_uint8] if size else ctypes.c_uint64
    builder = node.service_builder(iox2.ServiceName.new(name))
    return node, builder.request_response(request, ctypes.c_uint64).open_or_create()


def serve_iceoryx2(name, size, ready, stop):
    torch.set_num_threads(1)
    _node, service = iceoryx2_service(name, size)
    receive = service.server_builder().create().receive
    ready.set()
    while not stop.value:
        if (request := receive()) is None:
            continue
        if size:
            data = (ctypes.c_uint8 * size).from_address(request.payload_ptr)
            answer = checksum(torch.frombuffer(data, dtype=torch.int32))
        else:
            answer = ctypes.c_uint64.from_address(request.payload_ptr).value
        response = request.loan_uninit()
        ctypes.c_uint64.from_address(response.payload_ptr).value = answer
        response.assume_init().send()
        request.delete()


@contextlib.contextmanager
def iceoryx2(size):
    """Raw bytes, written in place into a loaned request, with both sides polling."""
    context, name = multiprocessing.get_context("forkserver"), f"peers/{secrets.token_hex(8)}"
    ready, stop = context.Event(), context.RawValue("b")
    server = context.Process(target=serve_iceoryx2, args=(name, size, ready, stop))
    server.start()
    if not ready.wait(120):
        raise TimeoutError("The iceoryx2 server did not start.")
    _node, service = iceoryx2_service(name, size)
    builder = service.client_builder()
    client = (builder.initial_max_slice_len(size) if size else builder).create()

    def call(value):
        if size:
            request = client.loan_slice_uninit(size)
            ctypes.memmove(request.payload_ptr, value.data_ptr(), size)
        else:
            request = client.loan_uninit()
            ctypes.c_uint64.from_address(request.payload_ptr).value = value
        pending = request.assume_init().send()
        while (response := pending.receive()) is None:
            pass
        return ctypes.c_uint64.from_address(response.payload_ptr).value

    try:
        yield call
    finally:
        stop.value = 1
        server.join(10)


@contextlib.contextmanager
def compiled_graph(reader, size):
    """Tensors go as NumPy arrays, which Ray reads without a copy."""
    from ray.dag import InputNode

    with InputNode() as given:
        graph = reader.read.bind(given)
    compiled = graph.experimental_compile(_buffer_size_bytes=size + (1 << 16))
    try:
        yield lambda value: compiled.execute(value.numpy() if size else value).get()
    finally:
        compiled.teardown()


def over_own_rpc(value):
    return rpc.rpc_sync(1, read, (value,))


def compare(rank, seconds):
    if rank:
        return None
    rows, running = [], contextlib.ExitStack()

    def build(started, size):
        running.close()  # The contender of the turn before.
        call = running.enter_context(started(size))
        return fresh(call, size)() if size else empty(call)()

    with ray_reader() as reader, running:
        contenders = {
            "memmap_rpc": lambda _: contextlib.nullcontext(over_memmap_rpc),
            "memmap_rpc.rpc": lambda _: contextlib.nullcontext(over_own_rpc),
            "iceoryx2": iceoryx2,
            "Ray Compiled Graph": lambda size: compiled_graph(reader, size),
        }
        for size in (0, *SIZES):
            work = ("polling send", "fresh") if size else ("polling call", "empty")
            builders = {name: partial(build, started, size) for name, started in contenders.items()}
            rows += in_turns(*work, size, builders, seconds, warm_up=20)
    return rows


def run(seconds):
    return memmap_rpc.spawn(compare, 2, (seconds,))[0]
