"""Connections by themselves: the ring, the descriptors, and what must be refused."""

import gc
import os
import random
import secrets
import socket
import threading

import pytest
import torch
from harness import DEADLINE, MIB, eventually, large, processes, succeed

import memmap_rpc
from memmap_rpc import _memory as memory
from memmap_rpc import _net as net
from memmap_rpc._codec import Policy, encode, pack
from memmap_rpc._util import deadlines
from memmap_rpc.errors import BrokenError, ClosedError, PeerError


@pytest.fixture
def address():
    return f"memmap_rpc/test/{secrets.token_hex(8)}"


@pytest.fixture
def listener(address):
    with net.listen(address) as listener:
        yield listener


@pytest.fixture
def ends(address, listener):
    ends = net.connect(address, deadlines.after(DEADLINE)), net.accept(listener)
    yield ends
    for end in ends:
        end.close()


def send(connection, value, seconds=DEADLINE):
    connection.send(pack(encode(value), Policy()), deadlines.after(seconds))


def receive(connection):
    return connection.receive(deadlines.after(DEADLINE)).load()


def test_no_destructor_runs_while_descriptors_are_taken_but_not_listed(ends):
    """It could let another thread read the record that names them."""
    sender, receiver = ends
    shared, interruptions = [torch.zeros(1).share_memory_() for _ in range(50)], []
    send(sender, shared)
    thresholds = gc.get_threshold()

    def read_too(phase, _):
        if phase == "start" and not interruptions and (delivery := receiver.poll()):
            interruptions.append(delivery)

    gc.callbacks.append(read_too)
    try:
        gc.set_threshold(1)
        delivery = receiver.poll()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.remove(read_too)
    assert len((delivery or interruptions[0]).load()) == 50


def test_messages_arrive_whole_and_in_order_however_the_ring_wraps(ends):
    sender, receiver = ends

    def messages():
        rng = random.Random(0)
        return (rng.randbytes(rng.choice((0, 1, 50, 7000, 130_000))) for _ in range(3000))

    writer = threading.Thread(target=lambda: [send(sender, data) for data in messages()])
    writer.start()
    assert all(receive(receiver) == data for data in messages())
    writer.join(DEADLINE)


@pytest.mark.parametrize("make", [lambda: bytes(100_000), lambda: torch.ones(32 * MIB)])
def test_sender_waits_once_the_reader_is_far_behind_and_nothing_is_lost(ends, make):
    (sender, receiver), sent, value = ends, 0, make()
    with pytest.raises(TimeoutError):
        while sent < 200:
            send(sender, value, 0.1)
            sent += 1
    assert sent > 8 and all(len(receive(receiver)) == len(value) for _ in range(sent))
    send(sender, "more")
    assert receive(receiver) == "more"
    memory.settle()


def ring_bytes():
    with open("/proc/self/smaps") as maps:
        parts = maps.read().split("memmap_rpc rings")[1:]
    return sum(1024 * int(part.split("Rss:")[1].split()[0]) for part in parts)


def test_idle_ring_gives_its_pages_back(ends):
    (sender, receiver), before = ends, ring_bytes()
    for _ in range(100):
        send(sender, bytes(100_000))
    assert all(receive(receiver) for _ in range(100)) and ring_bytes() - before > 9 * MIB
    eventually(lambda: ring_bytes() - before < MIB)


def test_each_message_keeps_its_block_though_an_earlier_one_is_dropped(ends):
    sender, receiver = ends
    tensor = memmap_rpc.share(large(7))
    send(sender, tensor)
    send(sender, tensor)
    del tensor
    sender.close()
    receiver.receive(deadlines.after(DEADLINE))
    others = [memmap_rpc.share(large(-1)) for _ in range(5)]
    memory.settle()
    assert (receive(receiver) == 7).all() and others


def test_message_that_is_never_opened_releases_its_block(ends):
    sender, receiver = ends
    memory.settle()
    before = memmap_rpc.stats().bytes_pooled
    send(sender, large())
    delivery = receiver.receive(deadlines.after(DEADLINE))
    memory.settle()
    assert memmap_rpc.stats().bytes_pooled >= before + MIB
    del delivery
    memory.settle()
    assert memmap_rpc.stats().bytes_pooled <= before


def test_closing_and_being_closed_on_raise_different_errors(ends):
    ours, theirs = ends
    send(ours, "last words")
    ours.close()
    assert receive(theirs) == "last words"
    for connection, kind, other in (
        (ours, ClosedError, BrokenError),
        (theirs, BrokenError, ClosedError),
    ):
        for use in (receive, lambda connection: send(connection, 1)):
            with pytest.raises(kind) as caught:
                use(connection)
            assert isinstance(caught.value, PeerError) and not isinstance(caught.value, other)


@pytest.mark.parametrize(
    ("packet", "size", "complaint"),
    [
        (b"GET / HTTP/1.1\r\n\r\n", None, "not from memmap_rpc"),
        (b"\1mrpc\x63", 4096, "version 99"),
        (b"\1mrpc%c" % net.VERSION, 4096, "does not hold two rings"),
    ],
)
def test_stranger_is_refused_with_the_reason(address, listener, packet, size, complaint):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as sock:
        sock.connect("\0" + address)
        with open(memory.libc.sealed_memfd("test", size or 1), "rb") as file:
            socket.send_fds(sock, [packet], [file.fileno()])
        with pytest.raises(PeerError, match=complaint):
            receive(net.accept(listener))


def connect_as_nobody(address):
    os.setuid(65534)
    with pytest.raises(PermissionError, match="uid 0"):
        net.connect(address, deadlines.after(DEADLINE))


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user")
def test_both_ends_refuse_another_user(address, listener):
    with processes() as start:
        succeed(start(connect_as_nobody, address))
    assert net.accept(listener) is None
