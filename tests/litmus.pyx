# cython: language_level=3
"""A ring's writer and reader in lockstep on two threads, so that their steps really overlap."""

import ctypes
import mmap
import threading

from libc.stdint cimport uint32_t, uint64_t

from memmap_rpc._memory.waits cimport load64, now, store64
from memmap_rpc._net.ring cimport AWAKE, FUTEX, RING_BYTES, Ring


cdef extern from "<sched.h>" nogil:
    int sched_yield()


cdef enum:  # Each word has a cache line to itself.
    BEGUN = 0
    ENDED = 16
    HAS_SEEN = 32

cdef uint64_t words[48]
cdef uint64_t STOP = -1


cdef uint64_t await_round(int word, uint64_t round) noexcept nogil:
    cdef int spins = 0
    while load64(words + word) < round:
        spins += 1
        if spins % 100_000 == 0:
            sched_yield()
    return load64(words + word)


def read(Ring ring):
    cdef uint64_t round = 1
    with nogil:
        store64(words + ENDED, round)
        while await_round(BEGUN, round + 1) != STOP:
            round += 1
            words[HAS_SEEN] = ring.ask_for(FUTEX)
            store64(words + ENDED, round)


def race(double seconds):
    """How many urgent records the reader saw, was woken for, and would have slept through."""
    memory = mmap.mmap(-1, RING_BYTES)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    cdef Ring writer = Ring(memory, address), reader = Ring(memory, address)
    cdef uint64_t round = 1, seen = 0, woken = 0, missed = 0
    cdef uint32_t signal
    cdef double deadline = now() + seconds
    words[BEGUN] = words[ENDED] = 0
    thread = threading.Thread(target=read, args=(reader,))
    thread.start()
    with nogil:
        await_round(ENDED, round)
    while now() < deadline:
        round += 1
        reader.position, writer.control.reader = writer.position, AWAKE
        writer.cursor = writer.position + 1
        writer.publish(0)
        store64(words + BEGUN, round)
        for _ in range(round * 7 % 1024):  # Each round, the two meet at another point.
            load64(&STOP)
        signal = writer.urge()
        await_round(ENDED, round)
        seen += words[HAS_SEEN]
        woken += signal != AWAKE
        missed += signal == AWAKE and not words[HAS_SEEN]
    store64(words + BEGUN, STOP)
    thread.join()
    return seen, woken, missed
