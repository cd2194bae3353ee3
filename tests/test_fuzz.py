"""Damaged messages and rings are refused, or give tensors that lie within their own memory.

Random bytes never get past the first length. So these tests damage real messages, field by field.
`make sanitize` runs them under AddressSanitizer.
"""

import collections
import mmap
import random
import socket
import struct

import torch
from harness import DEADLINE, identity

import memmap_rpc
from memmap_rpc._codec import Delivery, Policy, encode, pack
from memmap_rpc._memory import extent
from memmap_rpc._net import Connection
from memmap_rpc._util import deadlines
from memmap_rpc.errors import PeerError, SharingError

EDGES = (0, 1, 2, 5, 7, 8, 63, 64, 255, 2**16, 2**31 - 1, 2**32 - 1, 2**61, 2**63 - 1, 2**63, -1)
RECORD = 1 << 16  # Where a ring's first record is.
# What building a value from well-formed parts can still raise, as for a key that is a list.
HARMLESS = (TypeError, ValueError, AttributeError, ImportError)


def sample(shared):
    matrix = torch.ones(3, 4)
    tensors = [shared.t(), shared[1], matrix, matrix[1], torch.ones(0), torch.ones(2, 2).double()]
    return identity, (*tensors, 7, 0.5), {"key": [None, True, b"bytes", "text"]}


def damage(data, rng, start=0, stop=None):
    """Overwrite one to three numbers with edge cases, or with their neighbours."""
    for _ in range(rng.choice((1, 1, 2, 3))):
        width = rng.choice((1, 2, 4, 8))
        at = rng.randrange(start, (stop or len(data)) - width + 1)
        at -= at % width if rng.random() < 0.7 else 0
        old = int.from_bytes(data[at : at + width], "little")
        new = rng.choice(EDGES) if rng.random() < 0.6 else old + rng.choice((-8, -1, 1, 8))
        data[at : at + width] = (new % 256**width).to_bytes(width, "little")


def verdict(load):
    """Touches both ends of every tensor that arrives."""
    try:
        value = load()
    except (PeerError, SharingError) as error:
        return str(error).split(":")[-1].strip() if "malformed" in str(error) else "bad handle"
    except HARMLESS:
        return "bad value"
    except RuntimeError as error:
        assert "overflow" in str(error) or "require gradients" in str(error)
        return "bad value"
    for tensor in torch.utils._pytree.tree_leaves(value):
        if isinstance(tensor, torch.Tensor):
            start, stop = extent(tensor, storage := tensor.untyped_storage())
            assert stop == 0 or storage[start] + storage[stop - 1] >= 0
    return "loaded"


class Held:
    def __init__(self, region):
        self.claim = lambda: region


def test_decoder_survives_damage_to_every_field():
    message = pack(encode(sample(memmap_rpc.zeros(2, 3))), Policy())
    handles, rng = list(map(Held, message.regions)), random.Random(0)
    payload_at = len(message.body) - len(encode(sample(torch.ones(2, 3))).payload)
    verdicts = collections.Counter()
    for _ in range(30_000):
        body = bytearray(message.body)
        damage(body, rng)
        if body[payload_at] != 0x80:  # A pickle is code, and is trusted.
            cut = rng.randrange(len(body)) if rng.random() < 0.05 else None
            verdicts[verdict(Delivery(bytes(body[:cut]), handles).load)] += 1
    assert verdicts["loaded"] > 3000
    assert verdicts.keys() >= {
        "it is shorter than it says.",
        "a view is out of bounds.",
        "a view has an unknown dtype or piece.",
        "a view has an unknown reason.",
        "a piece has an unknown source or handle.",
        "its pieces do not match its handles.",
        "a tensor that it names did not come with it.",
        "it names a tensor or a ref that did not come with it.",
        "it has an unknown tag, or more items than bytes.",
        "it goes on after its value.",
    }


def test_decoder_refuses_nesting_that_would_overflow_the_stack():
    nested = bytes(24) + (b"\x08" + struct.pack("<q", 1)) * 100_000 + b"\0"
    assert verdict(Delivery(nested).load) == "it is nested too deeply."


def tapped_connection():
    """A sender, a receiver, and the memory of the ring between them."""
    (ours, tap), (relay, theirs) = (socket.socketpair(type=socket.SOCK_SEQPACKET) for _ in "ab")
    sender, receiver = Connection(ours.detach()), Connection(theirs.detach())
    sender.open()

    def forward():
        packet, fds, _, _ = socket.recv_fds(tap, 4096, 64)
        socket.send_fds(relay, [packet], fds)
        return [open(fd, "r+b") for fd in fds]

    with forward()[0] as rings:
        memory = mmap.mmap(rings.fileno(), 1 << 17)
    return sender, receiver, memory, forward, (tap, relay)


def test_ring_reader_survives_damage_to_positions_headers_and_handles():
    shared, rng = memmap_rpc.zeros(2, 3), random.Random(0)
    verdicts = collections.Counter()
    for _ in range(3000):
        sender, receiver, memory, forward, sockets = tapped_connection()
        sender.send(pack(encode(sample(shared)), Policy()), deadlines.after(DEADLINE))
        forward()[0].close()
        # The writer's positions, or the record's header and its handle.
        damage(
            memory, rng, *rng.choice([(0, 24), (RECORD, RECORD + 32), (RECORD + 32, RECORD + 64)])
        )

        def load(receiver=receiver):
            delivery = receiver.poll()
            return delivery and delivery.load()

        verdicts[verdict(load)] += 1
        for each in (sender, receiver, memory, *sockets):
            each.close()
    assert verdicts["loaded"] > 300
    assert verdicts.keys() >= {
        "the ring's positions make no sense.",
        "its record is longer than what was written.",
        "it is shorter than it says.",
        "bad handle",
    }
