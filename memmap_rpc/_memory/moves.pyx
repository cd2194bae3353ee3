# cython: cdivision=True
"""Moving a storage into shared memory in place, on proof that no write to it can be lost.

A torch operation takes a tensor's address, lets go of the GIL, and then writes there. So a move
keeps the GIL, which stops new operations from starting, and needs three facts about earlier ones:

- Every other Python thread is in a known wait.
- None of our own operations has the address.
- For a move that nobody asked for, the storage has no users but the tensors that are being sent,
  and C++ code holds none of those.

From the proof to the end of the move no Python code runs and no tensor dies, since either could
hand the GIL over. An audit hook is Python code too. One may run as the frames are asked for, so
that comes first, and neither `id` nor `frame.f_code` is used afterwards.
"""

import gc
import sys
import time

import torch

cimport cython
from cpython.buffer cimport PyBuffer_FillInfo
from cpython.pythread cimport PyThread_get_thread_ident
from cpython.ref cimport Py_INCREF
from posix.mman cimport (
    MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_NORESERVE, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap,
)

from memmap_rpc._memory import libc
from memmap_rpc._memory.pool import pool
from memmap_rpc._memory.tensor import is_dense
from memmap_rpc._util import private, threads

from memmap_rpc._memory cimport pages
from memmap_rpc._memory.libc cimport PyGC_Disable, PyGC_Enable
from memmap_rpc._memory.region cimport Region
from memmap_rpc._memory.storage cimport (
    LENT, PRIVATE, SHARED, Place, anchored, make_resizable, new_place, place_of, set_role,
)
from memmap_rpc._memory.waits cimport now


cdef extern from "frameobject.h":
    ctypedef struct PyFrameObject
    object PyFrame_GetCode "(PyObject*)PyFrame_GetCode"(PyFrameObject* frame)


CAN_MOVE = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
BUSY = "another thread or operation might be writing to it"

cdef size_t PAGE = libc.PAGE
# A smaller buffer is not worth two entries in the process's table of mappings, which holds 65,530.
cdef size_t MIN_VACATED_BYTES = 128 << 10, MAX_VACATED_BUFFERS = 8192
cdef size_t vacated = 0
cdef set resting = threads.resting
cdef dict verdicts = threads.verdicts
cdef void* newest_use = NULL


@cython.no_gc
cdef class Use:
    """Bytes that one of our operations has the address of, as a buffer. They are not moved."""

    def __getbuffer__(self, Py_buffer* buffer, int flags):
        PyBuffer_FillInfo(buffer, self, <void*>(self.address or 1), self.nbytes, False, flags)

    def __len__(self):
        return self.nbytes

    def __dealloc__(self):
        global newest_use
        if self.before != NULL:
            (<Use>self.before).after = self.after
        if self.after != NULL:
            (<Use>self.after).before = self.before
        elif newest_use == <void*>self:
            newest_use = self.before


cpdef Use use(size_t address, size_t nbytes, owner=None):
    """`owner` lives at least as long as the result."""
    global newest_use
    cdef Use new = Use.__new__(Use)
    new.address, new.nbytes, new.owner, new.before = address, nbytes, owner, newest_use
    if newest_use != NULL:
        (<Use>newest_use).after = <void*>new
    newest_use = <void*>new
    return new


cpdef str obstacle(tensor, storage):
    """Why the storage of a plain, dense CPU tensor can never be moved, or None if it can."""
    cdef Place place = place_of(storage)
    if place is not None and place.role == LENT:
        return "it is another worker's, and only lent to this one"
    if not CAN_MOVE:
        return "this release of torch cannot move a storage"
    if not storage.resizable() or storage.is_shared():
        return "its memory belongs to NumPy, a file or another owner"
    return "its memory is pinned" if tensor.is_pinned() else None


cdef bint _is_unused(size_t address, size_t nbytes) noexcept:
    cdef void* each = newest_use
    while each != NULL:
        if address <= (<Use>each).address < address + nbytes:
            return False
        each = (<Use>each).before
    return True


cdef dict _frames():
    """Before 3.12, Python can collect garbage while it has its list of threads locked.

    A destructor may then let in a thread that starts or ends, which waits for that lock with the
    GIL, and so stops the process for good.
    """
    cdef bint was_collecting = PyGC_Disable()
    try:
        return sys._current_frames()
    finally:
        if was_collecting:
            PyGC_Enable()


cdef bint _others_wait() except -1:
    cdef unsigned long own = PyThread_get_thread_ident()
    for thread, frame in _frames().items():
        if thread != own and thread not in resting:
            if not verdicts.get((PyFrame_GetCode(<PyFrameObject*>frame), frame.f_lasti)):
                return False
    return True


cdef bint _has_no_other_users(storage, list tensors) except -1:
    cdef dict users = {<size_t><void*>tensor: tensor for tensor in tensors}
    cdef dict holders = dict.fromkeys(users, 1)
    for tensor in list(users.values()):
        if (base := tensor._base) is not None:  # A view holds its base.
            key = <size_t><void*>base
            users[key], holders[key] = base, holders.get(key, 1) + 1
    if private.storage_use_count(storage._cdata) != len(users) + 1:  # `storage` is one too.
        return False
    return all([tensor._use_count() == holders[key] for key, tensor in users.items()])


cdef bint _is_proven(list storages, list only_users) except -1:
    if not (_others_wait() and all([_is_unused(s.data_ptr(), s.nbytes()) for s in storages])):
        return False
    with private.without_torch_function():
        return only_users is None or _has_no_other_users(storages[0], only_users)


cdef bint move(storage, list only_users, Role role) except -1:
    """Move a storage that has no obstacle, if that is proven safe now. Returns whether it was.

    With `only_users`, the storage must have no others. May raise OutOfMemoryError.
    """
    threads.judge_threads(_frames())
    if not _is_proven([storage], only_users):
        return False
    cdef size_t address = storage.data_ptr(), nbytes = storage.nbytes()
    cdef size_t helpers = pages.threads_for(nbytes)
    cdef Place place = place_of(storage)
    cdef bint vacates = nbytes >= MIN_VACATED_BYTES and vacated < MAX_VACATED_BUFFERS
    vacates &= place is None or place.region is None
    cdef Region region = pool.empty(nbytes, shift=address % PAGE if vacates else 0)
    cdef _OldBuffer old = _OldBuffer.__new__(_OldBuffer)
    cdef bint was_collecting = PyGC_Disable()
    try:
        if not _is_proven([storage], only_users) or not storage.resizable():
            return False
        if (storage.data_ptr(), storage.nbytes()) != (address, nbytes):
            return False
        place = place_of(storage)
        if place is None or place.region is not None:  # That one stays with the old buffer.
            place = new_place(storage, None, PRIVATE)
        place.region = region
        flat = anchored(place, torch.uint8)  # It must outlive the swap.
        other = flat.untyped_storage()
        old.storage = other if nbytes else other[0:0]
        make_resizable(old.storage)
        pages.copy_in(helpers, <char*>region.address, <char*>address, nbytes, NULL)
        storage._swap_data_ptr_(old.storage)
        place.old_buffer = old
        set_role(storage, place, role)
    finally:
        if was_collecting:
            PyGC_Enable()
    if vacates:
        old.vacate(address, region)
    return True


cdef bint _may_be_in_a_collective(tensor, storage) except -1:
    """Only in a process that has a group of gloo's or the like. C++ code then holds some view."""
    backends = {backend for backend, _ in private.process_groups.pg_map.values()}
    if tensor.requires_grad or backends <= {"memmap"}:
        return False
    with private.without_torch_function():
        if _has_no_other_users(storage, [tensor]):
            return False
        tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
        views = [each for each in tensors if is_dense(each) and private.is_alias_of(each, tensor)]
        return not _has_no_other_users(storage, [tensor, *views])


def share_in_place(tensor, storage, double deadline=0):
    """Make the storage of a plain tensor a shared one. Returns None, or else why it stays.

    Until `deadline`, it looks again while other threads are at work.
    """
    cdef Place place
    cdef Region region
    while True:
        place = place_of(storage)
        region = None if place is None else place.region
        if region is None or place.role == LENT or region.is_parted or region.window is not None:
            if (reason := obstacle(tensor, storage)) is not None:
                return reason
            if not _may_be_in_a_collective(tensor, storage) and move(storage, None, SHARED):
                return None
        elif place.role == SHARED or not region.loans:
            set_role(storage, place, SHARED)
            return None
        if not _pause(deadline):
            return BUSY


def rebind(list copies, list aliases, double deadline):
    """Fill each (source, target) of `copies`, and point each (tensor, alias) at its new storage.

    Returns False, having done nothing, if a write to some source could be lost.
    """
    cdef bint was_collecting
    while True:
        threads.judge_threads(_frames())
        was_collecting = PyGC_Disable()
        try:
            if _is_proven([source for source, _ in copies], None):
                for source, target in copies:
                    _copy_storage(source, target)
                with private.without_torch_function():
                    for tensor, alias in aliases:
                        tensor.data = alias
                return True
        finally:
            if was_collecting:
                PyGC_Enable()
        if not _pause(deadline):
            return False


cdef _copy_storage(source, target):
    cdef size_t nbytes = min(source.nbytes(), target.nbytes())
    cdef size_t to = target.data_ptr(), address = source.data_ptr()
    pages.copy_in(pages.threads_for(nbytes), <char*>to, <char*>address, nbytes, NULL)


cdef bint _pause(double deadline) except -1:
    if now() >= deadline:
        return False
    time.sleep(0.0005)
    return True


@cython.no_gc
cdef class _OldBuffer:
    """Where a storage used to be. Somebody may have kept a bare pointer to it.

    Freeing the buffer would crash that reader, and dropping its pages would feed it zeros. So the
    new block is mapped over the old addresses: the pages are saved, and the reader never knows.
    """

    cdef object storage
    cdef size_t start, nbytes  # The pages that show the block.

    cdef vacate(self, size_t address, Region region):
        global vacated
        # Only whole pages: malloc's own records lie on the first and the last.
        cdef size_t start = (address + PAGE - 1) // PAGE * PAGE
        cdef size_t nbytes = (address + region.nbytes - start) // PAGE * PAGE
        cdef size_t offset = region.offset + start - address
        if region.segment.map_again(start, offset, nbytes, MAP_PRIVATE | MAP_NORESERVE) != NULL:
            self.start, self.nbytes = start, nbytes
            vacated += 1

    def __dealloc__(self):
        global vacated
        cdef int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED
        if not self.nbytes:
            return
        vacated -= 1
        if mmap(<void*>self.start, self.nbytes, PROT_READ | PROT_WRITE, flags, -1, 0) == MAP_FAILED:
            Py_INCREF(self.storage)  # Malloc must never get pages that show another tensor.
