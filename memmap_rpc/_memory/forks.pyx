"""What a fork does to shared memory. The child gets leases of its own, and its own plain tensors.

All this happens inside `fork` itself. Between Python's own hooks, other threads and destructors
run.
"""

import os

from libc.stdint cimport uint32_t
from libc.stdio cimport fputs, stderr
from libc.stdlib cimport abort
from libc.string cimport memcpy
from posix.fcntl cimport O_CLOEXEC
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap, munmap
from posix.unistd cimport close

from memmap_rpc._memory.arena cimport SLOTS, Arena, all_arenas
from memmap_rpc._memory.libc cimport PyGC_Disable, PyGC_Enable, begin_epoch
from memmap_rpc._memory.region cimport Region, plain_regions


cdef extern from "<pthread.h>":
    """
    /* Set while Python forks in this thread, which then has the GIL. A fork by C code has not. */
    static _Thread_local int is_pythons_fork;
    """
    bint is_pythons_fork
    int pthread_atfork(void (*before)(), void (*in_parent)(), void (*in_child)())


cdef extern from *:
    enum: MREMAP_MAYMOVE, MREMAP_FIXED
    void* mremap(void* old, size_t old_size, size_t new_size, int flags, ...)
    int dup3(int old, int new, int flags)


cdef list arenas = [], on_loan = []
cdef bint is_ready = False  # Whether the child can have all that it needs.


def announce():
    global is_pythons_fork
    is_pythons_fork = True


cdef void before() noexcept:
    global arenas, is_ready
    if not is_pythons_fork:
        return
    cdef bint was_collecting = PyGC_Disable()
    arenas, is_ready = all_arenas(), True
    for arena in arenas:
        is_ready &= _seat_child(arena)
    for address in plain_regions:
        is_ready &= _keep_apart(<Region><void*><size_t>address)
    if was_collecting:
        PyGC_Enable()


cdef bint _seat_child(Arena arena) noexcept:
    """The child's leases exist before it does, so its tensors are never without one."""
    cdef int slot
    cdef uint32_t* held = arena.marks(arena.seat)
    arena.fd_for_child = arena.open_seat(&arena.seat_for_child)
    for slot in range(SLOTS):
        if held[slot] and arena.fd_for_child >= 0:
            arena.mark(arena.seat_for_child, slot, held[slot])
    return arena.fd_for_child >= 0


cdef bint _keep_apart(Region region) noexcept:
    if not region.loans:
        return region.freeze()
    # The parent must stay with the block until the call ends, so the child gets a copy.
    cdef size_t nbytes = region.page_bytes()
    cdef void* copy = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
    if copy == MAP_FAILED:
        return False
    region.copy_for_child = memcpy(copy, <void*>region.first_page(), nbytes)
    on_loan.append(region)
    return True


cdef void in_parent() noexcept:
    cdef Arena arena
    cdef Region region
    if is_pythons_fork:
        for arena in arenas:
            close(arena.fd_for_child)
        for region in on_loan:
            munmap(region.copy_for_child, region.page_bytes())
        _forget()


cdef void in_child() noexcept:
    global is_ready
    cdef Arena arena
    cdef Region region
    cdef size_t nbytes
    if not is_pythons_fork:
        return
    begin_epoch()
    for arena in arenas:
        is_ready &= dup3(arena.fd_for_child, arena.fd, O_CLOEXEC) >= 0
        close(arena.fd_for_child)
        arena.seat, arena.is_owned = arena.seat_for_child, False
        arena.seated.clear()
        arena.seated[arena.seat] = 1
    for region in on_loan:
        nbytes, region.is_parted, region.loans = region.page_bytes(), True, 0
        is_ready &= MAP_FAILED != mremap(
            region.copy_for_child, nbytes, nbytes, MREMAP_MAYMOVE | MREMAP_FIXED,
            <void*>region.first_page(),
        )
    if not is_ready:  # A fork cannot be refused, and this child would read other tensors' memory.
        fputs("memmap_rpc: a forked child is out of open files or of memory.\n", stderr)
        abort()
    _forget()


cdef void _forget() noexcept:
    global is_pythons_fork
    is_pythons_fork = False
    del arenas[:], on_loan[:]


os.register_at_fork(before=announce)
pthread_atfork(before, in_parent, in_child)
