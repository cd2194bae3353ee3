"""Connections between hosts, as ZeroMQ messages. `gateway.py` makes them, and checks the key.

A message's first frame is | Header | note | body |. Each large tensor follows as a frame of its
own, which ZeroMQ sends from the tensor's memory and which becomes the tensor on arrival.
"""

import collections
import contextlib
import threading
import time

from libc.math cimport INFINITY
from libc.stdint cimport uint8_t, uint32_t, uint64_t

import zmq

from memmap_rpc.errors import PeerError

from memmap_rpc._codec.buffers cimport Reader, read, skip
from memmap_rpc._codec.packing cimport Message
from memmap_rpc._codec.unpacking cimport Delivery
from memmap_rpc._memory.waits cimport now
from memmap_rpc._net.channel cimport Channel

# The first byte of a message. One without any only shows the sender whether the way is open.
MESSAGE, REFUSAL, HELLO, CHALLENGE, PROOF = b"M", b"R", b"H", b"C", b"P"

cdef double RETRY_SECONDS = 0.001
# These are compiled, and so run a signal's handler only after they have done their work.
cdef object send_frame = zmq.backend.Socket.send, receive_frame = zmq.backend.Socket.recv
cdef object get_option = zmq.backend.Socket.get
cdef object EVENTS = zmq.EVENTS, LAST = int(zmq.DONTWAIT), MORE = int(zmq.DONTWAIT | zmq.SNDMORE)
cdef int READABLE = zmq.POLLIN


cdef struct Header:
    char tag
    uint8_t kind
    uint32_t note_bytes
    uint64_t id


cdef class Socket:
    """A ZeroMQ socket that any thread may use. The pool's threads read it.

    `on_frames` gets each message, one at a time and in order. It returns None, or something to call
    once the socket is free again.
    """

    cdef readonly object socket
    cdef object pool, on_frames, lock, key
    cdef readonly bint is_closed

    def __init__(self, socket, pool, on_frames):
        self.socket, self.pool, self.on_frames = socket, pool, on_frames
        self.lock = threading.RLock()

    def start(self):
        self.key = self.pool.watch(self.socket.FD, self.read)
        self.pool.submit(self.read)

    def read(self):
        cdef list frames, callbacks = []
        with self.lock:
            while not self.is_closed and <int>get_option(self.socket, EVENTS) & READABLE:
                frames = [receive_frame(self.socket, LAST, False)]
                while frames[-1].more:
                    frames.append(receive_frame(self.socket, LAST, False))
                callback = self.on_frames(frames)
                if callback is not None and callback not in callbacks:
                    callbacks.append(callback)
        for callback in callbacks:
            callback()

    cpdef bint send(self, list frames, Message message=None) except -1:
        """Returns False if there is no room. Raises ConnectionError if the other end is gone."""
        cdef Py_ssize_t index
        cdef bint may_have_news = True
        interruption = None
        with self.lock:
            if self.is_closed:
                raise ConnectionError
            try:
                for index in range(len(frames)):
                    try:
                        send_frame(
                            self.socket, frames[index], MORE if index + 1 < len(frames) else LAST
                        )
                    except zmq.Again:
                        return False
                    except zmq.ZMQError:
                        raise ConnectionError from None
                    except BaseException as error:  # Half a message would spoil the next one.
                        interruption = error
                if message is not None:
                    message.is_sent = True
                may_have_news = <int>get_option(self.socket, EVENTS) & READABLE
            finally:
                if may_have_news:  # Any use of the socket takes the news off its descriptor.
                    self.pool.submit(self.read)
        if interruption is not None:
            raise interruption
        return True

    def close(self, double linger=0):
        """What has been sent may take up to `linger` seconds more to leave."""
        with self.lock:
            if not self.is_closed:
                self.is_closed = True
                self.pool.forget(self.key)
                self.socket.close(int(1000 * linger))

    def leave_to_parent(self):
        self.is_closed, self.lock = True, threading.RLock()


cdef class FarConnection(Channel):
    """`route` has the frames that tell the socket which of its connections this is."""

    cdef Socket socket
    cdef list route
    cdef object arrived, on_close
    cdef readonly object on_news
    cdef readonly bint is_open  # The other end has shown that it has the key.
    cdef bint is_cut

    def __init__(self, Socket socket, list route, on_close):
        self.socket, self.route, self.on_close = socket, route, on_close
        self.arrived, self.is_far = collections.deque(), True

    def watch(self, pool, callback):
        self.on_news = callback
        pool.submit(callback)

    def open(self, bytes label=None):
        self.is_open, self.label = True, label

    def say(self, bytes text):
        """Send something that is no message, unless there is no room."""
        try:
            self.socket.send([*self.route, text])
        except ConnectionError:
            self.has_hung_up = True

    cdef put(self, Message message, double deadline):
        cdef Header header = Header(c"M", message.kind, len(message.note), message.id)
        cdef list frames = [*self.route, (<char*>&header)[: sizeof(header)] + message.note]
        frames[-1] += message.body
        frames += [zmq.Frame(data, copy=False, track=True) for data in message.carried]
        trackers = [frame.tracker for frame in frames[len(self.route) + 1 :]]
        while not self.try_send(frames, message):
            if now() >= deadline:
                raise TimeoutError
            time.sleep(RETRY_SECONDS)
        frames.clear()
        for tracker in trackers:  # Until a tensor has left, a change to it would go along.
            with contextlib.suppress(zmq.NotDone):
                tracker.wait(-1 if deadline == INFINITY else max(deadline - now(), 0))

    cdef bint try_send(self, list frames, Message message) except -1:
        if self.refusal:
            raise PeerError(self.refusal)
        if self.has_hung_up or self.is_closed():
            raise self.ending()
        try:
            return self.is_open and self.socket.send(frames, message)
        except ConnectionError:
            raise self.ending() from None

    def receive(self, bytes first, list attached):
        """Take a message from an end that has the key. Returns whom to tell."""
        cdef Reader reader = Reader(first, len(first))
        cdef Header header
        cdef Delivery delivery
        if first.startswith(REFUSAL):
            return self.hang_up(first[1:].decode(errors="replace"))
        if first:
            read(&reader, &header, sizeof(header))
            delivery = Delivery.__new__(Delivery)
            delivery.kind, delivery.id, delivery.handles = header.kind, header.id, attached
            delivery.note = skip(&reader, header.note_bytes)[: header.note_bytes]
            delivery.body = reader.data[: reader.left]
            self.arrived.append(delivery)
        return self.on_news

    def hang_up(self, str refusal=None):
        """Note that nothing more will come. Returns whom to tell."""
        self.has_hung_up, self.refusal = True, self.refusal or refusal or None
        return self.on_news

    cdef bint has_record(self) noexcept:
        return len(self.arrived) > 0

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
            self.arrived.clear()
            self.on_close()
