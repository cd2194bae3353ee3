"""Connections between hosts, as ZeroMQ messages. `gateway.py` makes them, and checks the key.

A message is | Header | note | body |. Its large tensors go ahead of it in pieces, which ZeroMQ
sends from the tensors' own memory, and the receiver copies together. So do its note and body if
they are long. Heartbeats pass between the pieces, however slow the link is. The message itself
leaves only once all its pieces have, so that one which is given up halfway never arrives.

The GIL is the only lock.
"""

import collections
import contextlib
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

cdef str MALFORMED = "Refused a malformed message: it is shorter than it says."
cdef double RETRY_SECONDS = 0.001
cdef size_t MAX_OTHER_BYTES = 4096
cdef Py_ssize_t PIECE_BYTES = 256 << 10


cdef struct Header:  # For a piece, `kind` is whether it is the first, and `id` the whole's size.
    char tag
    uint8_t kind, is_long  # The last buffer of a long message has its note and its body.
    uint32_t buffers
    uint64_t note_bytes, id


cdef class Socket:
    """A ZeroMQ socket that any thread may use.

    The messages of open connections go straight to those. Any others go to `on_other(route, text)`,
    in a thread of the executor, one at a time and in order.
    Only a ROUTER has routes other than b"".
    """

    cdef object socket, executor, on_other, key, others
    cdef void* handle
    cdef int fd
    cdef bint is_router, is_muted, is_handling
    cdef readonly dict connections  # The open ones, by route.
    cdef readonly bint is_closed

    def __init__(self, socket, executor, on_other, bint is_router=False):
        self.socket, self.executor = socket, executor
        self.on_other, self.is_router = on_other, is_router
        self.handle, self.fd = <void*><size_t>socket.underlying, socket.FD
        self.connections, self.others = {}, collections.deque()

    def start(self):
        self.key = self.executor.watch(self.fd, self.read)
        self.executor.submit(self.read)

    cdef void mute(self, bint is_muted) noexcept:
        """While a thread spins on the descriptor, the executor need not wake another."""
        if is_muted != self.is_muted and not self.is_closed:
            self.is_muted = is_muted
            self.executor.mute(self.key, self.fd, is_muted)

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
                while last.has_more:
                    last = libzmq.receive(self.handle)
                connection = self.connections.get(route)
                if connection is not None and first.size and first.data[0] in b"MA":
                    connection.receive(first, last)
                    is_news = first.data[0] == c"M" or connection.has_hung_up
                    callback = connection.on_news if is_news else None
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
        self.executor.submit(self.handle_others)

    def handle_others(self):
        if not self.is_handling:
            self.is_handling = True
            try:
                while self.others:
                    self.on_other(*self.others.popleft())
            finally:
                self.is_handling = False

    cdef bint send(self, bytes route, bytes first, piece, Outflow outflow) except -1:
        """Returns False if there is no room. Raises ConnectionError if the other end is gone."""
        cdef int error = -1 if self.is_closed else 0
        cdef bint was_collecting = PyGC_Disable()
        try:
            if self.is_router and not error:
                error = libzmq.send(self.handle, route, len(route), True)
            if not error:
                error = libzmq.send(self.handle, first, len(first), piece is not None)
            if piece is not None and not error:
                libzmq.send_in_place(self.handle, piece, outflow)
        finally:
            if was_collecting:
                PyGC_Enable()
        if not self.is_closed and libzmq.is_readable(self.handle):
            self.executor.submit(self.read)
        if error and error != EAGAIN:
            raise ConnectionError
        return not error

    def close(self, double linger=0):
        """What has been sent may take up to `linger` seconds more to leave."""
        if not self.is_closed:
            self.is_closed = True
            # ZeroMQ's one thread would block for good on an event whose reader has been closed.
            self.socket.monitor(None, 0)
            self.executor.forget(self.key)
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

    def watch(self, executor, callback):
        self.on_news = callback
        executor.submit(callback)

    def open(self, bytes label=None):
        self.is_open, self.label, self.socket.connections[self.route] = True, label, self

    def say(self, bytes text):
        """Send something that is no message, unless there is no room."""
        try:
            self.socket.send(self.route, text, None, None)
        except ConnectionError:
            self.hang_up()

    def hang_up(self, str refusal=None):
        """Note that nothing more will come."""
        self.has_hung_up, self.refusal = True, self.refusal or refusal or None
        self.socket.executor.submit(self.on_news or bool)

    cdef put(self, Message message, double deadline):
        cdef list buffers = list(message.carried)
        cdef bytes text = message.note + message.body
        cdef Header header = Header(c"M", message.kind, False, 0, len(message.note), message.id)
        if len(text) > PIECE_BYTES:
            buffers.append(memoryview(text))
            header.is_long, text = True, b""
        header.buffers = len(buffers)
        text = (<char*>&header)[: sizeof(header)] + text
        if not buffers:
            while not self.try_send(text, None, None):
                _pause(deadline)
            message.is_sent = True
            return
        while self.is_sending_pieces:
            _pause(deadline)
        self.is_sending_pieces = True
        try:
            self.send_pieces(buffers, deadline)
            while not self.try_send(text, None, None):
                _pause(deadline)
            message.is_sent = True
        finally:
            self.is_sending_pieces = False
            if not message.is_sent and self.is_open:  # An empty first piece drops the others.
                header = Header(c"A", True, False, 0, 0, 0)
                self.say((<char*>&header)[: sizeof(header)])

    cdef bint try_put(self, Message message) except -1:
        if message.carried:  # Their tensors may change once this has returned.
            message.carried[:] = [data.copy() for data in message.carried]
        elif len(message.note) + len(message.body) <= PIECE_BYTES:
            with contextlib.suppress(TimeoutError):
                self.put(message, 0)
        return message.is_sent

    cdef send_pieces(self, list buffers, double deadline):
        """Returns once they have left. Until then, a change to a tensor would go along."""
        cdef Outflow outflow = Outflow()
        cdef Header header = Header(c"A", True, False, 0, 0, 0)
        try:
            for data in buffers:
                header.id = len(data)
                for start in range(0, len(data), PIECE_BYTES):
                    piece = data[start : start + PIECE_BYTES]
                    while not self.try_send((<char*>&header)[: sizeof(header)], piece, outflow):
                        _pause(deadline)
                    header.kind = False
            while not outflow.await_return(min(deadline, now() + 0.1)):
                self.check_open()
                if now() >= deadline:
                    raise TimeoutError
        finally:
            outflow.keep()

    cdef check_open(self):
        if self.refusal:
            raise PeerError(self.refusal)
        if self.has_hung_up or self.is_closed():
            raise self.ending()

    cdef bint try_send(self, bytes text, piece, Outflow outflow) except -1:
        self.check_open()
        try:
            return self.is_open and self.socket.send(self.route, text, piece, outflow)
        except ConnectionError:
            raise self.ending() from None

    cdef receive(self, Frame first, Frame last):
        cdef Delivery delivery = Delivery.__new__(Delivery)
        cdef Header header
        cdef const char* text = first.data + sizeof(Header)
        cdef size_t size = first.size - sizeof(Header)
        cdef list buffers = []
        if first.size < sizeof(Header):
            return self.hang_up(MALFORMED)
        memcpy(&header, first.data, sizeof(Header))
        if header.tag == c"A":
            return self.assemble(&header, last)
        if header.buffers:
            buffers, self.assemblies = self.assemblies, []
        if len(buffers) != header.buffers or header.is_long > header.buffers:
            return self.hang_up(MALFORMED)
        if header.is_long:
            whole = <Assembly>buffers.pop()
            text, size = whole.data, whole.filled
        if size < header.note_bytes:
            return self.hang_up(MALFORMED)
        delivery.kind, delivery.id, delivery.handles = header.kind, header.id, buffers
        delivery.note, delivery.body = text[: header.note_bytes], text[header.note_bytes : size]
        delivery.weight = sum(map(len, buffers)) + size * header.is_long
        self.arrived.append(delivery)

    cdef assemble(self, Header* header, Frame piece):
        if header.kind:
            self.assemblies = []
        if not header.id:
            return
        try:
            if not self.assemblies or (<Assembly>self.assemblies[-1]).is_complete():
                self.assemblies.append(Assembly(header.id))
            (<Assembly>self.assemblies[-1]).add(piece)
        except (MemoryError, ValueError) as error:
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
