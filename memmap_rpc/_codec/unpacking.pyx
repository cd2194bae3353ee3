"""Turns a message back into a value. Every size and position is checked before it is used."""

from cpython.buffer cimport PyObject_CheckBuffer
from cpython.ref cimport Py_INCREF
from cpython.tuple cimport PyTuple_New, PyTuple_SET_ITEM
from libc.stdint cimport int64_t
from libc.string cimport memcpy

import torch

from memmap_rpc import _memory as memory
from memmap_rpc._codec import devices, far_files
from memmap_rpc._codec.kinds import DTYPES, REASONS
from memmap_rpc._util import private
from memmap_rpc.errors import SharingError

from memmap_rpc._codec cimport layout, loans
from memmap_rpc._codec.borrowing cimport Borrowed, borrow_region, borrow_value
from memmap_rpc._codec.buffers cimport malformed, read, skip
from memmap_rpc._codec.layout cimport Piece, Sizes, View
from memmap_rpc._codec.values cimport decode_at, first_name
from memmap_rpc._memory.libc cimport copy_bytes
from memmap_rpc._memory.region cimport Region
from memmap_rpc._memory.storage cimport PRIVATE, SHARED, make_resizable, storage_in


cdef extern from *:
    bint add_overflows "__builtin_add_overflow"(int64_t a, int64_t b, int64_t* total)
    bint product_overflows "__builtin_mul_overflow"(int64_t a, int64_t b, int64_t* product)


cdef object prototypes = memory.prototypes, in_inference_mode = torch.is_inference_mode_enabled
cdef dict dtypes = {code: (dtype, dtype.itemsize) for code, dtype in DTYPES.items()}
cdef list reasons = REASONS
cdef object as_shared = memory.as_shared
cdef str WRITES_ARE_EXPECTED = "_memmap_rpc_writes_are_expected"


def expect_writes(tensor):
    """Say that a write to this copy of an argument deserves no warning."""
    setattr(tensor, WRITES_ARE_EXPECTED, True)


cdef class Delivery:
    """A message that has arrived. It can be loaded once.

    Each of its handles keeps a region from being recycled, and has a method `claim` that leases it.
    From another host, the handles are buffers instead.

    For the end of a call, `load` fills in three lists. `copies` has a (tensor, version, reason) for
    each tensor that was copied unasked, `shared` has the shared storages, and `borrowed` the loans.
    """

    def __cinit__(self):
        self.handles = self.copies = self.shared = self.borrowed = self.refs = ()
        self.body = self.note = b""

    def __init__(self, bytes body not None, handles=()):
        self.body, self.handles = body, handles

    def hold(self):
        """Lease the regions now, since handles that wait may each keep a descriptor open."""
        for handle in self.handles:
            try:
                PyObject_CheckBuffer(handle) or handle.claim()
            except Exception:
                pass  # `load` raises it again.

    def function_name(self):
        """That of a request which has not been loaded, if it can be read without running code."""
        cdef Reader body = Reader(self.body, len(self.body))
        cdef Sizes sizes
        if body.left < sizeof(sizes):
            return None
        read(&body, &sizes, sizeof(sizes))
        skip(&body, sizes.pieces * sizeof(Piece) + sizes.view_bytes + sizes.inline_bytes)
        return first_name(body.data, body.left)

    def written_copy(self):
        """Why a copy that has been written to since `load` is one. This lets go of the copies."""
        copies, self.copies = self.copies, ()
        for copy in copies:
            tensor = (<tuple>copy)[0]
            if tensor._version != (<tuple>copy)[1] and not hasattr(tensor, WRITES_ARE_EXPECTED):
                return (<tuple>copy)[2]
        return None

    def check_shared(self):
        """Raise if the callee has made a shared tensor leave its memory. This lets go of them."""
        storages, self.shared = self.shared, ()
        for storage in storages:
            if not storage.is_shared():
                raise SharingError(memory.GROWN)

    cpdef list end_loans(self):
        """Make all that was lent this worker's own. Returns what the lender must write back."""
        cdef list changes = []
        borrowed, self.borrowed, failure = self.borrowed, (), None
        for each in borrowed:
            try:
                changes.append((<Borrowed>each).end())
            except SharingError as error:  # The others must end all the same.
                failure = str(error)
        if failure is not None:
            raise SharingError(failure)
        return [change for change in changes if change is not None]

    cpdef load(self, carried=()):
        """The value that was sent. `carried` has the tensors that came by another transport."""
        cdef Reader body
        try:
            if not self.is_spilled:
                body = Reader(self.body, len(self.body))
            elif self.handles:
                block = self.handles[-1].claim()
                body = Reader(<char*><size_t>block.address, block.nbytes)
            else:
                malformed("its body is missing")
            tensors = self.tensors(&body, carried)
            if tensors and (self.device_map or (body.left and body.data[0] == layout.PLACED)):
                self.land(tensors, &body)
            return decode_at(body.data, body.left, tensors, self.refs)
        finally:
            self.handles = self.refs = ()

    cdef land(self, list tensors, Reader* body):
        """Move tensors to their devices. This leaves `body` at the encoded value."""
        cdef uint64_t nbytes
        places = {}
        if body.left and body.data[0] == layout.PLACED:
            skip(body, 1)
            read(body, &nbytes, 8)
            places = decode_at(skip(body, nbytes), nbytes, (), ())
        copies = [index for index, tensor in enumerate(tensors) if not memory.is_shared(tensor)]
        with torch.inference_mode(False):
            devices.land(tensors, places, copies, self.device_map or {})

    cdef list tensors(self, Reader* body, carried):
        """One tensor for each view. This leaves `body` at the payload."""
        cdef Sizes sizes
        cdef Reader views, inline_data
        cdef View view
        cdef Piece piece
        cdef const char* pieces
        cdef const char* source
        cdef int64_t nbytes, end
        cdef dict storages = None
        cdef list tensors = [], copies
        read(body, &sizes, sizeof(sizes))
        pieces = skip(body, sizes.pieces * sizeof(Piece))
        views = Reader(skip(body, sizes.view_bytes), sizes.view_bytes)
        inline_data = Reader(skip(body, sizes.inline_bytes), sizes.inline_bytes)
        if not sizes.views:
            return tensors
        self.copies = copies = []
        ordinary = torch.inference_mode(False) if in_inference_mode() else None
        if ordinary is not None:  # Stock RPC gives ordinary tensors even in inference mode.
            ordinary.__enter__()
        try:
            for _ in range(sizes.views):
                read(&views, &view, sizeof(view))
                if view.reason >= len(reasons):
                    malformed("a view has an unknown reason")
                if view.flags & layout.CARRIED:
                    if view.piece >= len(carried):
                        malformed("a tensor that it names did not come with it")
                    tensor = carried[view.piece]
                else:
                    kind = dtypes.get(view.dtype)
                    if kind is None or view.piece >= sizes.pieces:
                        malformed("a view has an unknown dtype or piece")
                    dtype, itemsize = <tuple>kind
                    shape, strides = _numbers(&views, view.ndim), _numbers(&views, view.ndim)
                    nbytes = _reach(shape, strides, itemsize)
                    if view.flags & layout.ALONE:
                        memcpy(&piece, pieces + view.piece * sizeof(Piece), sizeof(Piece))
                        if piece.source != layout.INLINE or piece.nbytes != <uint64_t>nbytes:
                            malformed("a view is out of bounds")
                        source = _inline_bytes(inline_data, piece)
                        tensor = prototypes[dtype].new_empty_strided(shape, strides)
                        copy_bytes(<char*><size_t>tensor.data_ptr(), source, nbytes)
                    else:
                        storages = storages or {}
                        found = storages.get(view.piece)
                        if found is None:
                            source = pieces + view.piece * sizeof(Piece)
                            found = self.storage_of(source, inline_data, itemsize, carried)
                            storages[view.piece] = found
                        storage, room, origin = <tuple>found
                        if view.offset < 0 or (
                            product_overflows(view.offset, itemsize, &end)
                            or add_overflows(end, nbytes, &end)
                            or (nbytes and end > room)
                        ):
                            malformed("a view is out of bounds")
                        tensor = prototypes[dtype].new().set_(storage, view.offset, shape, strides)
                        if type(origin) is Borrowed:
                            (<Borrowed>origin).add(tensor, view.flags & layout.AS_PLAIN)
                        elif origin is not None and not view.flags & layout.AS_PLAIN:
                            as_shared(tensor, origin.name)
                    _apply_flags(tensor, view.flags)
                if view.reason:
                    version = 0 if view.flags == layout.ALONE else tensor._version
                    copies.append((tensor, version, reasons[view.reason]))
                tensors.append(tensor)
        finally:
            if ordinary is not None:
                ordinary.__exit__(None, None, None)
        return tensors

    cdef tuple storage_of(self, const char* at, Reader inline_data, size_t itemsize, carried):
        """The storage of a piece, its size, and its Borrowed or its segment unless it is a copy."""
        cdef Piece piece
        cdef const char* source
        cdef Region region = None
        cdef Borrowed borrowed
        memcpy(&piece, at, sizeof(piece))
        if piece.source == layout.INLINE:
            source = _inline_bytes(inline_data, piece)
            storage = torch.UntypedStorage(piece.nbytes, device="cpu")
            copy_bytes(<char*><size_t>storage.data_ptr(), source, piece.nbytes)
        elif piece.source == layout.ATTACHED and piece.position < <uint64_t>len(self.handles):
            storage = _over_buffer(self.handles[piece.position], piece.nbytes, itemsize)
        elif piece.source == layout.BROUGHT and piece.position < <uint64_t>len(carried):
            storage = carried[piece.position].untyped_storage()
            if storage.nbytes() != piece.nbytes:
                malformed("its pieces do not match its buffers")
        elif piece.source == layout.FAR_FILE:
            skip(&inline_data, piece.position)
            line = inline_data.data[: inline_data.left].partition(b"\n")[0]
            region = far_files.open_file(line, piece.nbytes)
        elif piece.source <= layout.MIRROR and piece.position < <uint64_t>len(self.handles):
            region = self.handles[piece.position].claim()
        else:
            malformed("a piece has an unknown source or handle")
        if piece.source >= layout.IN_PLACE:
            way = loans.IN_PLACE if piece.source == layout.IN_PLACE else loans.MIRROR
            borrowed = borrow_region(piece.loan, way, region, piece.nbytes)
        elif region is not None:
            if region.nbytes != piece.nbytes:
                malformed("its pieces do not match its handles")
            if piece.source == layout.SNAPSHOT:
                return storage_in(region, PRIVATE), piece.nbytes, None
            self.shared = self.shared or []
            self.shared.append(storage := storage_in(region, SHARED))
            return storage, piece.nbytes, region.segment
        elif piece.loan:
            borrowed = borrow_value(piece.loan, storage)
        else:
            return storage, piece.nbytes, None
        self.borrowed = self.borrowed or []
        self.borrowed.append(borrowed)
        return borrowed.storage, piece.nbytes, borrowed


cdef _over_buffer(buffer, uint64_t nbytes, size_t itemsize):
    if not PyObject_CheckBuffer(buffer) or not 0 < <uint64_t>len(buffer) == nbytes:
        malformed("its pieces do not match its buffers")
    storage = torch.frombuffer(buffer, dtype=torch.uint8).untyped_storage()
    make_resizable(storage)
    return storage.clone() if storage.data_ptr() % itemsize else storage


cdef const char* _inline_bytes(Reader inline_data, Piece piece) except NULL:
    skip(&inline_data, piece.position)
    return skip(&inline_data, piece.nbytes)


cdef tuple _numbers(Reader* views, size_t count):
    cdef const char* data = skip(views, 8 * count)
    cdef tuple numbers = PyTuple_New(count)
    cdef size_t index
    cdef int64_t number
    for index in range(count):
        memcpy(&number, data + 8 * index, 8)
        item = <object>number
        Py_INCREF(item)
        PyTuple_SET_ITEM(numbers, index, item)
    return numbers


cdef int64_t _reach(tuple shape, tuple strides, int64_t itemsize) except -1:
    """The bytes from a view's first to its last, gaps included."""
    cdef int64_t size, stride, step, items = 1
    cdef bint is_empty = False, overflows = False
    cdef Py_ssize_t dim
    for dim in range(len(shape)):
        size, stride = shape[dim], strides[dim]
        if size < 0 or stride < 0:
            malformed("a view is out of bounds")
        is_empty |= size == 0
        if product_overflows(size - 1, stride, &step) or add_overflows(items, step, &items):
            overflows = True
    if not is_empty and (overflows or product_overflows(items, itemsize, &items)):
        malformed("a view is out of bounds")
    return 0 if is_empty else items


cdef inline int _apply_flags(tensor, int flags) except -1:
    if flags & layout.CONJUGATE:
        if not tensor.is_complex():
            malformed("a real view is conjugate")
        private.set_conj(tensor, True)
    if flags & layout.NEGATIVE:
        private.set_neg(tensor, True)
    if flags & layout.REQUIRES_GRAD:
        tensor.requires_grad_()
    return 0
