"""Connections between hosts, as ZeroMQ messages. `gateway.py` makes them, and checks the key.

A message's first frame is | Header | note | body |. Each large tensor follows as a frame of its
own, which ZeroMQ sends from the tensor's memory and which becomes the tensor on arrival.

The exception is a tensor too large for malloc to recycle. ZeroMQ would read it into new pages, and
faulting those in takes longer than the transfer. So it goes ahead of its message in pieces, which
the receiver copies into huge pages, and its own frame is empty. The GIL is the only lock.
"""

import collections
import time

from libc.errno cimport EAGAIN
from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

from memmap_rpc.errors import PeerError

from memmap_rpc._codec.packing cimport Message
from memmap_rpc._codec.unpacking cimport Delivery
from memmap_rpc._memory.libc cimport PyGC_Disable, PyGC_Enable
from memmap_rpc._memory.waits cimport now
from memmap_rpc._net cimport libzmq
from memmap_rpc._net.channel cimport Channel
from memmap_rpc._net.libzmq cimport Assembly, Frame, Outflow

# The first byte of a message. One without any only shows the sender whether the way is open.
MESSAGE, REFUSAL, HELLO, CHALLENGE, PROOF, WELCOME = b"M", b"R", b"H", b"C", b"P", b"W"

cdef double RETRY_SECONDS = 0.001
cdef size_t MAX_OTHER_BYTES = 4096
cdef Py_ssize_t MAX_WHOLE_BYTES = 24 << 20, PIECE_BYTES = 1 << 20


cdef struct Header:  # For a piece, `kind` is whether it is the first, and `id` the whole's size.
    char tag
    uint8_t kind
    uint32_t note_bytes
    uint64_t id


cdef class Socket:
    """A ZeroMQ socket that any thread may use.

    The messages of open connections go straight to those. Any others go to `on_other(route, text)`,
    in a thread of the pool, one at a time and in order. Only a ROUTER has routes other than b"".
    """

    cdef object socket, pool, on_other, key, others
    cdef void* handle
    cdef int fd
    cdef bint is_router, is_muted, is_handling
    cdef readonly dict connections  # The open ones, by route.
    cdef readonly bint is_closed

    def __init__(self, socket, pool, on_other, bint is_router=False):
        self.socket, self.pool, self.on_other, self.is_router = socket, pool, on_other, is_router
        self.handle, self.fd = <void*><size_t>socket.underlying, socket.FD
        self.connections, self.others = {}, collections.deque()

    def start(self):
        self.key = self.pool.watch(self.fd, self.read)
        self.pool.submit(self.read)

    cdef void mute(self, bint is_muted) noexcept:
        """While a thread spins on the descriptor, the pool need not wake another."""
        if is_muted != self.is_muted and not self.is_closed:
            self.is_muted = is_muted
            self.pool.mute(self.key, self.fd, is_muted)

    def read(self):
        for callback in self.collect():
            callback()

    cdef list collect(self):
        """Take all that has arrived, and return whom to tell."""
        cdef list callbacks = []
        cdef FarConnection connection
        cdef Frame first, last
        cdef bytes route = b""
        cdef bint was_collecting = PyGC_Disable()
        try:
            while not self.is_closed and libzmq.is_readable(self.handle):
                if self.is_router:
                    first = libzmq.receive(self.handle)
                    route = first.data[: first.size]
                first = last = libzmq.receive(self.handle)
                attached = []
                while last.has_more:
                    attached.append(last := libzmq.receive(self.handle))
                connection = self.connections.get(route)
                if connection is not None and first.size and first.data[0] in b"MA":
                    connection.receive(first, attached)
                    callback = connection.on_news
                elif first.size:
                    self.others.append((route, first.data[: min(first.size, MAX_OTHER_BYTES)]))
                    callback = self.handle_others_soon
                else:
                    continue
                if callback is not None and callback not in callbacks:
                    callbacks.append(callback)
        finally:
            if was_collecting:
                PyGC_Enable()
        return callbacks

    def handle_others_soon(self):
        self.pool.submit(self.handle_others)

    def handle_others(self):
        if not self.is_handling:
            self.is_handling = True
            try:
                while self.others:
                    self.on_other(*self.others.popleft())
            finally:
                self.is_handling = False

    cdef bint send(self, bytes route, bytes first, list buffers, Outflow outflow) except -1:
        """Returns False if there is no room. Raises ConnectionError if the other end is gone."""
        cdef int error = -1 if self.is_closed else 0
        cdef bint was_collecting = PyGC_Disable()
        try:
            if self.is_router and not error:
                error = libzmq.send(self.handle, route, len(route), True)
            if not error:
                error = libzmq.send(self.handle, first, len(first), bool(buffers))
            if buffers and not error:
                libzmq.send_in_place(self.handle, buffers, outflow)
        finally:
            if was_collecting:
                PyGC_Enable()
        if not self.is_closed and libzmq.is_readable(self.handle):
            self.pool.submit(self.read)
        if error and error != EAGAIN:
            raise ConnectionError
        return not error

    def close(self, double linger=0):
        """What has been sent may take up to `linger` seconds more to leave."""
        if not self.is_closed:
            self.is_closed = True
            # ZeroMQ's one thread would block for good on an event whose reader has been closed.
            self.socket.monitor(None, 0)
            self.pool.forget(self.key)
            self.socket.close(int(1000 * linger))

    def leave_to_parent(self):
        self.is_closed = True


cdef class FarConnection(Channel):
    """`route` tells the socket which of its connections this is."""

    cdef Socket socket
    cdef bytes route
    cdef object arrived, on_close
    cdef readonly object on_news
    cdef readonly bint is_open  # Both ends have shown that they have the key.
    cdef bint is_cut, is_sending_pieces
    cdef list assemblies  # The tensors whose pieces have come for the next message.

    def __init__(self, Socket socket, bytes route, on_close):
        self.socket, self.route, self.on_close = socket, route, on_close
        self.arrived, self.is_far, self.news_fd = collections.deque(), True, socket.fd
        self.assemblies = []

    def watch(self, pool, callback):
        self.on_news = callback
        pool.submit(callback)

    def open(self, bytes label=None):
        self.is_open, self.label, self.socket.connections[self.route] = True, label, self

    def say(self, bytes text):
        """Send something that is no message, unless there is no room."""
        try:
            self.socket.send(self.route, text, [], None)
        except ConnectionError:
            self.hang_up()

    def hang_up(self, str refusal=None):
        """Note that nothing more will come."""
        self.has_hung_up, self.refusal = True, self.refusal or refusal or None
        self.socket.pool.submit(self.on_news or bool)

    cdef put(self, Message message, double deadline):
        cdef Header header = Header(c"M", message.kind, len(message.note), message.id)
        cdef bytes first = (<char*>&header)[: sizeof(header)] + message.note + message.body
        cdef Outflow outflow = Outflow() if message.carried else None
        cdef list whole = [], large = []
        for data in message.carried:
            whole.append(data if len(data) <= MAX_WHOLE_BYTES else None)
            if whole[-1] is None:
                large.append(data)
        while self.is_sending_pieces:
            _pause(deadline)
        self.is_sending_pieces = bool(large)
        try:
            for data in large:
                for start in range(0, len(data), PIECE_BYTES):
                    header = Header(c"A", start == 0 and data is large[0], 0, len(data))
                    piece = [data[start : start + PIECE_BYTES]]
                    while not self.try_send((<char*>&header)[: sizeof(header)], piece, outflow):
                        _pause(deadline)
            while self.is_sending_pieces and not large or not self.try_send(first, whole, outflow):
                _pause(deadline)
            message.is_sent = True
        finally:
            if large:
                self.is_sending_pieces = False
            if outflow is not None:  # Until a tensor has left, a change to it would go along.
                outflow.await_return(deadline if message.is_sent else 0)

    cdef bint try_send(self, bytes first, list buffers, Outflow outflow) except -1:
        if self.refusal:
            raise PeerError(self.refusal)
        if self.has_hung_up or self.is_closed():
            raise self.ending()
        try:
            return self.is_open and self.socket.send(self.route, first, buffers, outflow)
        except ConnectionError:
            raise self.ending() from None

    cdef receive(self, Frame first, list attached):
        cdef Delivery delivery = Delivery.__new__(Delivery)
        cdef Header header
        if first.size >= sizeof(Header):
            memcpy(&header, first.data, sizeof(Header))
        if first.size < sizeof(Header) or first.size - sizeof(Header) < header.note_bytes:
            return self.hang_up("Refused a malformed message: it is shorter than it says.")
        if header.tag == c"A":
            return self.assemble(&header, attached)
        if self.assemblies:  # Those of a message that was given up are dropped here too.
            attached = [each if len(each) else self.assemblies.pop(0) for each in attached]
            self.assemblies = []
        cdef size_t body_start = sizeof(Header) + header.note_bytes
        delivery.kind, delivery.id, delivery.handles = header.kind, header.id, attached
        delivery.note = first.data[sizeof(Header) : body_start]
        delivery.body = first.data[body_start : first.size]
        self.arrived.append(delivery)

    cdef assemble(self, Header* header, list attached):
        if header.kind:
            self.assemblies = []
        try:
            if not self.assemblies or (<Assembly>self.assemblies[-1]).is_complete():
                self.assemblies.append(Assembly(header.id))
            (<Assembly>self.assemblies[-1]).add(attached[0])
        except (MemoryError, IndexError, ValueError) as error:
            self.hang_up(f"Cannot receive a tensor of {header.id} bytes: {error!r}.")

    cdef look(self):
        self.socket.read()

    cdef bint has_record(self) noexcept:
        return len(self.arrived) > 0

    cdef bint arm(self) noexcept:
        self.socket.mute(False)
        return self.has_record()

    cdef void disarm(self) noexcept:
        self.socket.mute(True)

    cdef Delivery take(self):
        return self.arrived.popleft() if self.arrived and not self.is_closed() else None

    cdef bint is_closed(self) noexcept:
        return self.is_cut or self.socket.is_closed

    def refuse(self, error):
        self.say(REFUSAL + str(error).encode(errors="replace"))
        self.close()

    cpdef close(self):
        if not self.is_cut:
            self.is_cut, self.on_news = True, None
            self.socket.mute(False)
            self.socket.connections.pop(self.route, None)
            self.arrived.clear()
            self.assemblies = []
            self.on_close()


cdef _pause(double deadline):
    if now() >= deadline:
        raise TimeoutError
    time.sleep(RETRY_SECONDS)
