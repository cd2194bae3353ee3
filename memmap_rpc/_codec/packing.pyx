"""Turns an encoded value into a message for one destination, as the sharing rule says."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t

import numpy as np
import torch

from memmap_rpc import _memory as memory
from memmap_rpc._codec import devices, far_files, pieces
from memmap_rpc._codec.kinds import DTYPE_CODES, REASON_CODES, Reason
from memmap_rpc._codec.rule import is_promised, is_same_memory
from memmap_rpc._codec.values import encode
from memmap_rpc._memory import pool, totals
from memmap_rpc.errors import OutOfMemoryError, SharingError

from memmap_rpc._codec cimport layout, loans
from memmap_rpc._codec.buffers cimport Writer, free_writer, write
from memmap_rpc._codec.entries cimport Encoded, Entry
from memmap_rpc._codec.layout cimport Piece, Sizes, View
from memmap_rpc._codec.loans cimport Loan, move_if_due
from memmap_rpc._codec.rule cimport LEND, SHARE, choose, share_first
from memmap_rpc._memory.libc cimport copy_bytes
from memmap_rpc._memory.moves cimport use
from memmap_rpc._memory.region cimport Region

NO_MEMORY = "there was no shared memory to spare"
FAR = "the receiver is on another host"

# A longer body goes through a block of the pool, which costs more calls but two copies fewer.
cdef size_t MAX_BODY = 128 << 10
cdef bytes NO_TENSORS = bytes(sizeof(Sizes))

cdef object reason_type = Reason, as_asked = Reason.NONE
cdef dict dtypes = {dtype: (code, dtype.is_complex) for dtype, code in DTYPE_CODES.items()}
cdef dict reason_codes = REASON_CODES
cdef set expected = {Reason.NONE, Reason.SMALL, Reason.GRADIENT}  # Copies that are no fallback.
cdef object not_dense = Reason.NOT_DENSE, in_autograd = Reason.AUTOGRAD


cdef struct Span:  # Bytes that go into the inline data.
    const char* address
    size_t nbytes


class CarrierNeededError(SharingError):
    """The message has a tensor that only another transport can take."""


class NoRoomForCopyError(CarrierNeededError, OutOfMemoryError):
    """The same, because there is no shared memory for a copy."""


cdef class Message:
    """What is sent. It holds its regions, so they are not recycled while it lives.

    `carried` has the tensors that are left to another transport or, for another host that has no
    such one, the buffers that go with the body. If the message `is_spilled`, its body lies in its
    last region. `weight` counts the shared memory that was filled for it alone. Whoever sends
    a message that has `loans` must end those when its call ends.
    """

    def __cinit__(self):
        self.body, self.regions, self.carried, self.note = b"", (), (), b""


cpdef Message pack(Encoded encoded, Policy policy, device_map=None):
    cdef Message message
    if encoded.has_devices or (device_map and encoded.entries):
        encoded = _staged(encoded, policy, device_map or {})
    if not encoded.entries and (<size_t>len(encoded.payload) <= MAX_BODY or policy.far):
        message = Message.__new__(Message)
        message.body = NO_TENSORS + encoded.payload
        return message
    try:
        return _Packer(policy, not (policy.far and policy.has_carrier)).pack(encoded)
    except NoRoomForCopyError:
        if not policy.has_carrier:
            raise
    totals.fallbacks[NO_MEMORY] += 1
    return _Packer(policy, False).pack(encoded)


cdef Encoded _staged(Encoded encoded, Policy policy, device_map):
    """A device map leaves alone what is the same memory."""
    mapped = [not is_same_memory(entry, policy) for entry in encoded.entries]
    entries, places = devices.to_cpu(encoded.entries, mapped, device_map)
    listed = encode(places).payload
    start = bytes([layout.PLACED]) + len(listed).to_bytes(8, "little")
    return Encoded(start + listed + encoded.payload, entries, encoded.refs)


cdef class _Packer:
    """Builds one message. Unless it `may_copy`, every copy is left to the carrier."""

    cdef Policy policy
    cdef Loans loans
    cdef bint may_copy, is_far
    cdef Py_ssize_t snapshot_from
    cdef Sizes sizes
    cdef Writer pieces, views, spans
    cdef list regions, carried
    cdef list kept  # What the spans point into, if no entry keeps it.
    cdef size_t shared, copied, weight

    def __cinit__(self, Policy policy, bint may_copy):
        self.policy, self.may_copy, self.snapshot_from = policy, may_copy, policy.snapshot_from
        self.regions, self.carried, self.kept, self.is_far = [], [], [], policy.far

    def __dealloc__(self):
        free_writer(&self.pieces)
        free_writer(&self.views)
        free_writer(&self.spans)

    cdef Message pack(self, Encoded encoded):
        cdef Entry entry
        cdef list ways = self.choose_ways(encoded.entries)
        cdef dict aliases = self.find_aliases(encoded.entries, ways), placed = {}
        cdef Py_ssize_t index = 0
        for entry in encoded.entries:
            way = ways[index]
            index += 1
            group = aliases.get(entry) if aliases else None
            if type(way) is Region:
                self.pass_shared(entry, way, placed)
            elif way is LEND:
                self.lend(entry, group, placed)
            elif not self.may_copy or way is not_dense or way is in_autograd:
                self.carry(entry, way)
            else:
                self.copy(entry, way, group, placed)
        message = self.assemble(encoded.payload)
        if self.shared:
            totals.bytes_shared += self.shared
        if self.copied:
            totals.bytes_copied += self.copied
        return message

    cdef list choose_ways(self, entries):
        """Ask the rule about each entry, and move those that it says to share."""
        cdef Entry entry
        cdef list ways = []
        cdef bint has_moved = False
        for entry in entries:
            ways.append(way := choose(entry, self.policy))
            if way is SHARE:
                share_first(entry, self.policy)
                has_moved = True
                self.weight += entry.nbytes
        # A move takes along every view of a storage, even those that came earlier.
        return [choose(entry, self.policy) for entry in entries] if has_moved else ways

    cdef dict find_aliases(self, entries, list ways):
        """For each entry that is copied or lent, all those of its storage. None if they all differ.

        If one of them is lent, this changes `ways` so that all are.
        """
        cdef dict groups = {}, aliases = {}
        cdef set lent = set()
        cdef Entry entry
        if len(ways) < 2 or len({<size_t><void*>(<Entry>e).storage for e in entries}) == len(ways):
            return None
        for entry, way in zip(entries, ways):
            if type(way) is not Region and way is not not_dense and way is not in_autograd:
                aliases[entry] = groups.setdefault((id(entry.storage), entry.scope), [])
                aliases[entry].append(entry)
                if way is LEND:
                    lent.add(id(aliases[entry]))
        for index, entry in enumerate(entries if lent else ()):
            if id(aliases.get(entry)) in lent:
                ways[index] = LEND
        return aliases

    cdef pass_shared(self, Entry entry, Region region, dict known):
        piece = known.get(region)
        if piece is None:
            if self.is_far:
                piece = self.add_far_file(region, entry.refusal)
            else:
                if not region.segment.id:
                    memory.check_backing(region)
                piece = self.add_region(region, layout.SHARED)
            known[region] = piece
        flags = layout.AS_PLAIN if entry.is_parameter else 0
        self.add_view(entry, piece, as_asked, entry.tensor.storage_offset(), None, flags)
        self.shared += entry.nbytes

    cdef copy(self, Entry entry, reason, list group, dict placed):
        """`group` has the entries of this storage, and `placed` those whose bytes are in."""
        if reason not in expected:
            totals.fallbacks[reason.value] += 1
        if _is_simple_and_alone(entry, group):
            piece = self.add_bytes(entry.storage, entry.address, entry.nbytes)
            flags = layout.ALONE if entry.nbytes < self.snapshot_from else 0
            return self.add_view(entry, piece, reason, 0, None, flags)
        if entry not in placed:
            self.place(group or [entry], placed, False)
        piece, offset, strides = placed[entry]
        self.add_view(entry, piece, reason, offset, strides, 0)

    cdef lend(self, Entry entry, list group, dict placed):
        if entry not in placed and self.may_copy and not self.is_far:
            move_if_due(entry.storage, [(<Entry>each).tensor for each in group or (entry,)])
            if entry.is_simple:
                entry.fill_from_dlpack()  # Its address may have changed.
        if _is_simple_and_alone(entry, group):
            start = entry.address - entry.storage.data_ptr()
            piece = self.add_loan(entry.storage, [entry.tensor], start, start + entry.nbytes, None)
            return self.add_view(entry, piece, as_asked, 0, None, 0)
        if entry not in placed:
            self.place(group or [entry], placed, True)
        piece, offset, strides = placed[entry]
        flags = layout.AS_PLAIN if entry.is_parameter else 0
        self.add_view(entry, piece, as_asked, offset, strides, flags)

    cdef place(self, list group, dict placed, bint is_lent):
        """Copy or lend the bytes behind the views of one storage, so that aliases stay aliases."""
        tensors, storage = [entry.tensor for entry in group], group[0].storage
        for span in pieces.plan(tensors, storage):
            members, start, stop = [tensors[i] for i in span.members], span.start, span.stop
            if len(members) == 1 and pieces.is_wasteful(span, tensors):
                if is_lent:
                    compact = pieces.raw(members[0]).contiguous()
                    piece = self.add_loan(storage, members, start, stop, compact)
                    placed[group[span.members[0]]] = piece, 0, compact.stride()
                else:
                    placed[group[span.members[0]]] = self.add_compacted(members[0])
                continue
            if is_lent and stop > start:
                piece = self.add_loan(storage, members, start, stop, None)
            else:
                piece = self.add_bytes(storage, storage.data_ptr() + start, stop - start)
            for member, tensor in zip(span.members, members):
                offset = max(0, tensor.storage_offset() - start // tensor.itemsize)
                placed[group[member]] = piece, offset, tensor.stride()

    cdef Py_ssize_t add_loan(self, storage, list tensors, start, stop, compact) except -1:
        cdef Loan loan
        cdef Py_ssize_t index
        cdef bint is_near = self.may_copy and not self.is_far
        if self.loans is None:
            self.loans = Loans()
        try:
            loan = self.loans.add(storage, tensors, start, stop, compact, is_near)
        except OutOfMemoryError as error:
            self.loans.close(True)
            raise NoRoomForCopyError(*error.args) from None
        owner = storage if loan.original is None else loan.original
        if is_near:
            source = layout.IN_PLACE if loan.way == loans.IN_PLACE else layout.MIRROR
            index = self.add_region(loan.block, source)
            self.weight += loan.nbytes if loan.way == loans.MIRROR else 0
        elif self.may_copy:
            index = self.add_bytes(owner, <size_t>loan.source(), loan.nbytes)
        else:
            buffer = use(<size_t>loan.source(), loan.nbytes, owner)
            self.carried.append(torch.frombuffer(buffer, dtype=torch.uint8))
            index = self.add_piece(Piece(layout.BROUGHT, 0, len(self.carried) - 1, 0))
        cdef Piece* piece = <Piece*>self.pieces.data + index
        piece.loan, piece.nbytes = loan.id, loan.nbytes
        return index

    cdef carry(self, Entry entry, reason):
        cdef View view
        policy = self.policy
        if not policy.has_carrier:
            raise CarrierNeededError(f"Cannot send a tensor over this connection: {reason.value}.")
        if (policy.far or reason is Reason.AUTOGRAD) and entry.dense:
            if entry.nbytes >= self.snapshot_from or is_promised(entry, policy):
                totals.fallbacks[FAR if policy.far else reason.value] += 1
        if policy.threshold is None or entry.scope is not None:
            reason = as_asked
        view = View(len(self.carried), 0, layout.CARRIED, reason_codes[reason], 0, 0)
        write(&self.views, &view, sizeof(view))
        self.sizes.views += 1
        self.carried.append(entry.tensor.clone() if entry.is_array else entry.tensor)

    cdef add_view(
        self, Entry entry, size_t piece, reason, int64_t offset, tuple strides, int flags
    ):
        """Without `strides`, the view has the tensor's own."""
        cdef int64_t number
        cdef View view
        tensor = entry.tensor
        if entry.needs_grad and not entry.is_parameter:
            flags |= layout.REQUIRES_GRAD
        dtype, is_complex = <tuple>dtypes[tensor.dtype]
        if is_complex and tensor.is_conj():
            flags |= layout.CONJUGATE
        if tensor.is_neg():
            flags |= layout.NEGATIVE
        view = View(piece, dtype, flags, reason_codes[reason], entry.ndim, offset)
        self.sizes.views += 1
        if strides is None and entry.is_simple:
            write(&self.views, &view, sizeof(view))
            write(&self.views, entry.geometry, 16 * entry.ndim)
            return
        numbers = (*tensor.shape, *(tensor.stride() if strides is None else strides))
        view.ndim = len(numbers) // 2
        write(&self.views, &view, sizeof(view))
        for number in numbers:
            write(&self.views, &number, 8)

    cdef Py_ssize_t add_bytes(self, owner, size_t address, Py_ssize_t nbytes) except -1:
        self.copied += nbytes
        if nbytes < self.snapshot_from or not nbytes:
            return self.add_inline(<char*>address, nbytes, layout.INLINE, nbytes)
        if self.is_far:
            self.carried.append(np.frombuffer(use(address, nbytes, owner), np.uint8))
            return self.add_piece(Piece(layout.ATTACHED, 0, len(self.carried) - 1, nbytes))
        return self.add_region(self.allocate(pool.copy_of, (address, nbytes)), layout.SNAPSHOT)

    cdef tuple add_compacted(self, tensor):
        raw = pieces.raw(tensor)
        if raw.nbytes < self.snapshot_from or self.is_far:
            self.kept.append(packed := raw.contiguous())
            return self.add_bytes(packed, packed.data_ptr(), packed.nbytes), 0, packed.stride()
        region = self.allocate(pool.empty, (raw.nbytes,))
        strides = torch.empty(raw.shape, device="meta").stride()
        storage = torch.frombuffer(region.view(), dtype=torch.uint8).untyped_storage()
        memory.view_of(storage, raw.dtype, 0, raw.shape, strides).copy_(raw)
        self.copied += raw.nbytes
        return self.add_region(region, layout.SNAPSHOT), 0, strides

    cdef Py_ssize_t add_far_file(self, region, str refusal) except -1:
        cdef bytes line = None if refusal else far_files.describe_file(region)
        if line is None:
            raise SharingError(
                refusal
                or "Cannot pass a shared tensor to another host as the same memory. Send "
                "by_value(tensor), or keep it in a file on a network file system (path=)."
            )
        self.kept.append(line)
        return self.add_inline(line, len(line), layout.FAR_FILE, region.nbytes)

    cdef Py_ssize_t add_inline(self, const char* data, size_t size, int source, nbytes) except -1:
        cdef Span span = Span(data, size)
        write(&self.spans, &span, sizeof(span))
        self.sizes.inline_bytes += size
        return self.add_piece(Piece(source, 0, self.sizes.inline_bytes - size, nbytes))

    cdef Py_ssize_t add_region(self, Region region, int source) except -1:
        self.regions.append(region)
        return self.add_piece(Piece(source, 0, len(self.regions) - 1, region.nbytes))

    cdef Py_ssize_t add_piece(self, Piece piece) except -1:
        write(&self.pieces, &piece, sizeof(piece))
        self.sizes.pieces += 1
        return self.sizes.pieces - 1

    cdef allocate(self, function, tuple args):
        """Memory for a copy, unlike memory for sharing, can be done without."""
        try:
            region = function(*args)
        except OutOfMemoryError as error:
            if self.may_copy:
                raise NoRoomForCopyError(*error.args) from None
            raise
        self.weight += region.nbytes
        return region

    cdef Message assemble(self, bytes payload):
        cdef Message message = Message.__new__(Message)
        cdef size_t index, size = sizeof(Sizes) + self.pieces.size + self.views.size
        cdef Span* spans = <Span*>self.spans.data
        cdef char* out
        size += self.sizes.inline_bytes + len(payload)
        # A message with no regions goes through the carrier, which takes a body of any length.
        if size <= MAX_BODY or self.is_far or not (self.may_copy or self.regions):
            message.body = PyBytes_FromStringAndSize(NULL, size)
            out = PyBytes_AS_STRING(message.body)
        else:
            self.regions.append(self.allocate(pool.empty, (size,)))
            out, message.is_spilled = <char*><size_t>self.regions[-1].address, True
        self.sizes.view_bytes = self.views.size
        out = _append(out, <char*>&self.sizes, sizeof(Sizes))
        out = _append(out, self.pieces.data, self.pieces.size)
        out = _append(out, self.views.data, self.views.size)
        for index in range(self.spans.size // sizeof(Span)):
            out = _append(out, spans[index].address, spans[index].nbytes)
        _append(out, payload, len(payload))
        message.regions, message.carried, message.weight = self.regions, self.carried, self.weight
        message.loans = self.loans
        return message


cdef bint _is_simple_and_alone(Entry entry, list group) except -1:
    if not entry.is_simple or (group is not None and len(group) > 1):
        return False
    cdef size_t address = entry.storage.data_ptr(), end = address + <size_t>entry.storage.nbytes()
    return 0 < address <= entry.address and entry.address + entry.nbytes <= end


cdef inline char* _append(char* out, const char* data, size_t nbytes) noexcept:
    copy_bytes(out, data, nbytes)
    return out + nbytes
