"""Connections: messages between two processes of one host, through a ring each way.

Beside the rings is a Unix socket. It is the doorbell of a reader that sleeps, it carries
descriptors, and it ends when the other process does. A record in a ring is:

    | Header | handles | numbers of descriptors to close | note | body |
"""

cimport libc.errno as C
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from libc.stdint cimport uint16_t, uint32_t
from posix.mman cimport munmap

from memmap_rpc._memory import libc
from memmap_rpc._net.channel import VERSION, other_version
from memmap_rpc._util import timer
from memmap_rpc.errors import MemmapRpcError, PeerError

from memmap_rpc._codec.buffers cimport Writer, free_writer, malformed, write
from memmap_rpc._memory.libc cimport PyGC_Disable, PyGC_Enable, fail
from memmap_rpc._memory.waits cimport (
    POLLIN, POLLRDHUP, futex_wake, load64, now, poll, pollfd, store64,
)
from memmap_rpc._net cimport packets, ring
from memmap_rpc._net.handles cimport Handle
from memmap_rpc._net.packets cimport MAX_FDS, receive_packet, send_packet


cdef extern from "<sys/socket.h>" nogil:
    enum: SHUT_RDWR
    int shutdown(int sock, int how)


cdef bytes GREETING = b"%cmrpc" % packets.HELLO
cdef double SWEEP_SECONDS = 1.0
cdef size_t FILE_BYTES = 2 * ring.RING_BYTES
# The kernel refuses all of a user's sends once `ulimit -n` descriptors are in transit. So those
# that wait for one stopped worker must stay far below that.
cdef uint64_t MAX_IN_TRANSIT = 64, NONE = -1


cdef struct Header:
    uint64_t id, weight
    uint32_t handles, evicted, note_bytes, body_bytes
    uint16_t kind, is_spilled, is_empty, unused


cdef class _Mapping:
    cdef size_t address

    def __dealloc__(self):
        if self.address:
            munmap(<void*>self.address, FILE_BYTES)


cdef class Connection(Channel):
    """One end of a connection, over a connected socket that it takes over. One end must `open` it.

    Any thread may send. One at a time may `receive`, and only that one may `close`; the others can
    `interrupt`. The GIL is the only lock, so whatever changes the state runs no Python code.
    """

    def __cinit__(self, int fd):
        self.socket, self.exports, self.imports = Descriptor(fd), Exports(), Imports()

    def fileno(self):
        return self.socket.get()

    def watch(self, executor, callback):
        self.is_watched = True
        return executor.watch(self.socket.get(), callback)

    def open(self, bytes label=b""):
        """Make the rings. Messages can follow at once, even if the other end has yet to accept."""
        cdef Descriptor file = Descriptor(libc.sealed_memfd("memmap_rpc rings", FILE_BYTES))
        cdef bytes hello = GREETING + bytes([VERSION]) + label
        self.map_rings(file.get(), True)
        self.incoming.control.reader = self.outgoing.control.reader = ring.DOORBELL
        if send_packet(self.socket.get(), <char*>hello, len(hello), &file.number, 1) < 0:
            if C.errno not in (C.EPIPE, C.ECONNRESET):  # Receiving reports these.
                fail("sendmsg")

    cdef map_rings(self, int fd, bint is_opener):
        cdef _Mapping mapping = _Mapping()
        mapping.address = libc.map_shared(fd, FILE_BYTES)
        first = Ring(mapping, mapping.address)
        second = Ring(mapping, mapping.address + ring.RING_BYTES)
        self.outgoing, self.incoming = (first, second) if is_opener else (second, first)

    # Sending.

    def send(self, Message message, double deadline):
        """Send a message, waiting only if the other end is far behind. May raise TimeoutError."""
        while self.outgoing is None and not (self.has_hung_up or self.is_closed()):
            self.pump()
            if self.outgoing is None and not self.has_hung_up:
                _sleep_on(self.socket.get(), POLLIN, deadline, 0.05)
        self.put(message, deadline)
        self.wake()

    cdef put(self, Message message, double deadline):
        """The reader sends no word of new room, since that is so seldom needed. So this polls."""
        while not self.try_put(message):
            self.wake()
            if _sleep_on(self.socket.get(), POLLRDHUP, deadline, 0.002):
                raise self.ending()

    cdef bint try_put(self, Message message) except -1:
        """Publish a message, unless there is no room. It is quiet until `wake` is called."""
        if not self.will_sweep and self.outgoing is not None:
            if message.regions or self.outgoing.is_bloated:
                self.will_sweep = True
                timer.call_later(SWEEP_SECONDS, self._sweep)
        if self.has_hung_up or self.is_closed():
            raise self.ending()
        cdef bint was_collecting = PyGC_Disable()
        try:
            return self.write_record(message)
        finally:
            if was_collecting:
                PyGC_Enable()
            if self.exports.dropped:
                self.exports.dropped.clear()

    cdef bint write_record(self, Message message) except -1:
        """Without a message, this tells the other end only which descriptors it can close."""
        cdef Exports exports = self.exports
        cdef Header header = Header(0, 0, 0, 0, 0, 0, 0, 0, True, 0)
        cdef Handle handle
        cdef uint64_t number
        cdef bytes note = b"", body = b""
        regions = ()
        if message is not None:
            regions, note, body = message.regions, message.note, message.body
            header.id, header.kind, header.weight = message.id, message.kind, message.weight
            header.is_spilled, header.is_empty = message.is_spilled, False
        cdef size_t size = sizeof(header) + len(note) + len(body) + 8 * len(exports.evicted)
        if regions:
            size += (sizeof(handle) + 8) * len(regions) + 8 * len(exports.by_segment)
        if size > <size_t>ring.CAPACITY // 2:
            raise MemmapRpcError(
                "Cannot send so many shared tensors or RRefs in one message: their list takes "
                f"{size} bytes, and the limit is {ring.CAPACITY // 2}. Send them in parts."
            )
        if not self.outgoing.reserve(size):
            return False
        if regions and self.losses != load64(&self.outgoing.control.losses):
            self.losses = load64(&self.outgoing.control.losses)
            exports.evict(False)
        if regions:
            limit = load64(&self.outgoing.control.descriptors_read) + MAX_IN_TRANSIT
            if not exports.announce(self.socket.get(), regions, limit if self.is_watched else NONE):
                return False
        cdef Writer handles = Writer(NULL, 0, 0)
        try:
            for region in regions:
                handle = exports.pin(region)
                write(&handles, &handle, sizeof(handle))
            exports.trim()
            header.handles, header.evicted = len(regions), len(exports.evicted)
            header.note_bytes, header.body_bytes = len(note), len(body)
            self.outgoing.append(&header, sizeof(header))
            if regions:
                self.outgoing.append(handles.data, handles.size)
        finally:
            free_writer(&handles)
        if header.evicted:
            for number in exports.evicted:
                self.outgoing.append(&number, 8)
            exports.evicted.clear()
        self.outgoing.append(<char*>note, len(note))
        self.outgoing.append(<char*>body, len(body))
        self.outgoing.publish(header.weight)
        if message is not None:
            message.is_sent = True
        return True

    cdef void wake(self) noexcept:
        cdef char packet = packets.WAKE_UP
        if self.is_closed():
            return
        cdef uint32_t signal = self.outgoing.urge()
        if signal == ring.FUTEX:
            futex_wake(&self.outgoing.control.reader)
        elif signal != ring.AWAKE:  # If the socket is full, it wakes the reader anyway.
            send_packet(self.socket.get(), &packet, 1, NULL, 0)

    cdef bint is_drained(self) noexcept:
        return self.outgoing.is_drained()

    cdef object has_started(self, uint64_t id, bint is_async):
        return load64(&self.outgoing.control.started[is_async]) >= id

    def _sweep(self):
        """Give back the descriptors and the pages that are no longer in use."""
        self.will_sweep = False
        if self.has_hung_up or self.is_closed():
            return
        cdef bint was_collecting = PyGC_Disable()
        try:
            self.outgoing.shrink()
            if self.outgoing.is_drained():  # Or a stopped reader would get them again and again.
                self.exports.evict(True)
            if self.exports.evicted and self.write_record(None):
                self.wake()
        finally:
            if was_collecting:
                PyGC_Enable()
        self.exports.dropped.clear()
        if self.exports.by_segment or self.exports.evicted or self.outgoing.is_bloated:
            self.will_sweep = True
            timer.call_later(SWEEP_SECONDS, self._sweep)

    # Receiving.

    def receive(self, double deadline):
        """The next message. Raises TimeoutError, or PeerError at the end or for nonsense."""
        while (delivery := self.poll()) is None:
            _sleep_on(self.socket.get(), POLLIN, deadline, 3600)
        return delivery

    def poll(self):
        """The next message. After None, `fileno` turns readable when there may be one."""
        self.pump()
        while (delivery := self.take()) is None:
            if self.has_hung_up or self.is_closed():
                raise self.ending()
            if not self.arm():
                break
        return delivery

    cdef pump(self):
        # Another thread must not read a record whose descriptors this one has taken but not listed.
        cdef bint was_collecting = PyGC_Disable()
        try:
            self.take_packets()
        finally:
            if was_collecting:
                PyGC_Enable()

    cdef take_packets(self):
        cdef char packet[4096]
        cdef int fds[MAX_FDS]
        cdef int count
        cdef ssize_t size
        while not (self.has_hung_up or self.is_closed()):
            size = receive_packet(self.socket.get(), packet, sizeof(packet), fds, &count)
            if size < 0 and C.errno == C.EAGAIN:
                return
            if size == 1 and packet[0] == packets.WAKE_UP and not count:
                continue
            descriptors = [Descriptor(fd) for fd in fds[:count]]
            if size <= 0:
                self.has_hung_up = True
            elif packet[0] == packets.REFUSAL:
                self.refusal = packet[1:size].decode("utf-8", "replace")
            elif self.incoming is None:
                self.on_hello(packet[:size], descriptors)
            elif packet[0] != packets.SEGMENTS:
                malformed("a packet is of an unknown kind")
            else:
                if not self.imports.add(packet + 1, size - 1, descriptors):
                    store64(&self.incoming.control.losses, self.incoming.control.losses + 1)
                store64(&self.incoming.control.descriptors_read, self.imports.count)

    cdef on_hello(self, bytes packet, list descriptors):
        if not packet.startswith(GREETING) or len(packet) == len(GREETING):
            raise PeerError("Refused a packet that is not from memmap_rpc.")
        if packet[len(GREETING)] != VERSION:
            raise PeerError(other_version(packet[len(GREETING)]))
        if not descriptors:
            raise PeerError("Cannot accept a connection: too many open files. Raise ulimit -n.")
        fd = descriptors[0].fileno()
        if not libc.is_sealed(fd) or libc.file_size(fd) != FILE_BYTES:
            raise PeerError("Refused a connection whose file does not hold two rings.")
        try:
            self.map_rings(fd, False)
        except OSError as error:
            raise PeerError(f"Cannot accept a connection: {error}") from None
        self.label = packet[len(GREETING) + 1 :]

    cdef bint has_record(self) noexcept:
        return self.incoming is not None and self.incoming.has_record()

    cdef bint arm(self) noexcept:
        if self.incoming is None or self.is_closed():
            return False
        return self.incoming.ask_for(ring.DOORBELL)

    cdef void disarm(self) noexcept:
        if self.incoming is not None and not self.is_closed():
            self.incoming.ask_for(ring.AWAKE)

    cdef Delivery take(self):
        cdef Delivery delivery = None
        cdef bint was_collecting
        while delivery is None:
            if self.incoming is None or self.is_closed() or not self.incoming.has_record():
                break
            was_collecting = PyGC_Disable()
            evicted = []  # Dropping a segment lets go of the GIL, so that comes last.
            try:
                delivery = self.read(evicted)
            finally:
                if was_collecting:
                    PyGC_Enable()
        return delivery

    cdef Delivery read(self, list evicted):
        cdef Ring source = self.incoming
        cdef Header header
        cdef Handle handle
        cdef uint64_t number, unread = source.unread()
        if not unread:
            return None
        source.consume(&header, sizeof(header))
        if unread < (
            sizeof(header) + sizeof(handle) * <uint64_t>header.handles
            + 8 * <uint64_t>header.evicted + header.note_bytes + header.body_bytes
        ):
            malformed("its record is longer than what was written")
        cdef Delivery delivery = Delivery.__new__(Delivery)
        delivery.kind, delivery.id, delivery.is_spilled = header.kind, header.id, header.is_spilled
        if header.handles:
            delivery.handles = []
        for _ in range(header.handles):
            source.consume(&handle, sizeof(handle))
            if handle.descriptor not in self.imports.by_number:
                self.pump()
            delivery.handles.append(self.imports.pinned(handle))
        for _ in range(header.evicted):
            source.consume(&number, 8)
            if number not in self.imports.by_number:
                self.pump()
            evicted.append(self.imports.by_number.pop(number, None))
        if header.note_bytes:
            delivery.note = PyBytes_FromStringAndSize(NULL, header.note_bytes)
            source.consume(PyBytes_AS_STRING(delivery.note), header.note_bytes)
        if header.body_bytes:
            delivery.body = PyBytes_FromStringAndSize(NULL, header.body_bytes)
            source.consume(PyBytes_AS_STRING(delivery.body), header.body_bytes)
        source.release(header.weight)
        delivery.weight = header.weight
        return None if header.is_empty else delivery

    # Ending.

    cdef bint is_closed(self) noexcept:
        return self.is_cut or self.socket.get() < 0

    def refuse(self, error):
        cdef bytes packet = bytes([packets.REFUSAL]) + str(error).encode(errors="replace")[:2048]
        send_packet(self.socket.get(), <char*>packet, len(packet), NULL, 0)
        self.close()

    def interrupt(self):
        """End the connection, and so wake the thread that is receiving."""
        self.is_cut = True
        shutdown(self.socket.get(), SHUT_RDWR)

    cpdef close(self):
        self.interrupt()
        self.socket.close()
        self.exports, self.imports = Exports(), Imports()


cdef bint _sleep_on(int fd, short events, double deadline, double longest) except -1:
    """Returns whether one of the events came. Raises TimeoutError once the deadline has passed."""
    cdef pollfd watched = pollfd(fd, events, 0)
    cdef double seconds = min(deadline - now(), longest)
    if seconds <= 0:
        raise TimeoutError
    with nogil:
        poll(&watched, 1, 1 + <int>(1000 * seconds))
    PyErr_CheckSignals()
    return watched.revents != 0
