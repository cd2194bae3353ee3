"""System calls, and raw access to memory.

Which of these calls `os` and `fcntl` offer depends on how Python was built: conda-forge's has
neither memfds nor seals. So they are all made here.
"""

import os

cimport libc.errno as C
from cpython.buffer cimport PyBUF_WRITE
from cpython.memoryview cimport PyMemoryView_FromMemory
from libc.string cimport memcpy, memset
from posix.fcntl cimport fcntl, flock
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, PROT_WRITE, madvise, mmap
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close as close_fd


cdef extern from * nogil:
    """
    #include <fcntl.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    /* The kernel's own numbers, which older C libraries have no names for. */
    enum { CLOEXEC_AND_SEALABLE = 3, ADD_SEALS = 1033, GET_SEALS = 1034, FIXED_SIZE = 7 };
    enum { POPULATE_READ = 22, PUNCH_HOLE_KEEP_SIZE = 3 };
    """
    enum: CLOEXEC_AND_SEALABLE, ADD_SEALS, GET_SEALS, FIXED_SIZE
    enum: POPULATE_READ, PUNCH_HOLE_KEEP_SIZE, SYS_memfd_create
    enum: UNNAMED_FILE "O_TMPFILE"
    long syscall(long number, ...)
    int getpagesize()
    int fallocate(int fd, int mode, long offset, long nbytes)
    int posix_fallocate(int fd, long offset, long nbytes)


PAGE = getpagesize()
O_TMPFILE = UNNAMED_FILE

cdef enum:
    COPY_WITH_GIL = 1 << 16  # Such a copy takes 2 us, less than getting the GIL back may.
    RESERVED_AT_ONCE = 16 << 20


cdef int fail(str call) except -1:
    cdef int code = C.errno
    raise OSError(code, f"{call}: {os.strerror(code)}")


# Memory.

def view(size_t address, Py_ssize_t nbytes):
    """The bytes at `address`. The caller keeps that memory alive for as long as the view."""
    return PyMemoryView_FromMemory(<char*>(address or 1), nbytes, PyBUF_WRITE)


cdef void copy_bytes(char* target, const char* source, size_t nbytes) noexcept:
    if nbytes >= COPY_WITH_GIL:
        with nogil:
            memcpy(target, source, nbytes)
    elif nbytes:
        memcpy(target, source, nbytes)


def copy(size_t target, size_t source, size_t nbytes):
    """Copy between two addresses, letting other threads run if that is worth it."""
    if target != source:
        copy_bytes(<char*>target, <char*>source, nbytes)


def zero(size_t address, size_t nbytes):
    with nogil:
        memset(<void*>address, 0, nbytes)


def round_up(value, step=PAGE):
    return -(-value // step) * step


def map_shared(int fd, size_t nbytes):
    """Map a file for writing. Unlike `mmap.mmap`, this keeps no descriptor of its own."""
    cdef void* start = mmap(NULL, nbytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0)
    if start == MAP_FAILED:
        fail("mmap")
    return <size_t>start


def prefault(size_t address, size_t nbytes):
    """Enter existing pages in the page table at once: 15 ms for 64 MiB, against 38 one by one.

    Kernels before 5.14 refuse, and then fault the pages in as they are used.
    """
    with nogil:
        madvise(<void*>address, nbytes, POPULATE_READ)


# Files.

def memfd(str name):
    cdef bytes text = name.encode()
    cdef int fd = syscall(SYS_memfd_create, <char*>text, CLOEXEC_AND_SEALABLE)
    if fd < 0:
        fail("memfd_create")
    return fd


def sealed_memfd(str name, size):
    """A file in memory whose size nobody can change, so that no access to it is a SIGBUS."""
    cdef int fd = memfd(name)
    try:
        os.ftruncate(fd, size)
        if fcntl(fd, ADD_SEALS, FIXED_SIZE) < 0:
            fail("fcntl")
    except BaseException:
        close_fd(fd)
        raise
    return fd


def is_sealed(int fd):
    cdef int seals = fcntl(fd, GET_SEALS)
    return seals >= 0 and seals & FIXED_SIZE == FIXED_SIZE


def file_size(int fd):
    cdef struct_stat status
    if fstat(fd, &status) < 0:
        fail("fstat")
    return status.st_size


def reserve(int fd, long offset, long nbytes):
    """Give part of a file its pages now, where a shortage is an error and not a SIGBUS.

    Older kernels undo a whole reservation on any signal. So this reserves in pieces, and halves
    them until one fits between two signals of a profiler's timer.
    """
    cdef long end = offset + nbytes, piece = RESERVED_AT_ONCE
    cdef int code
    while offset < end:
        piece = min(piece, end - offset)
        with nogil:
            code = posix_fallocate(fd, offset, piece)
        if code == 0:
            offset += piece
        elif code == C.EINTR:
            piece = max(piece // 2, getpagesize())
        else:
            raise OSError(code, os.strerror(code))
        PyErr_CheckSignals()


cdef bint punch_hole(int fd, long offset, long nbytes) noexcept:
    """Give the pages of part of a file back to the system. Returns False if it refuses."""
    cdef int result
    with nogil:
        result = fallocate(fd, PUNCH_HOLE_KEEP_SIZE, offset, nbytes)
    return result == 0


# Locks on bytes of a file. They belong to an open-file description, and end when it is closed.

cdef int set_lock(
    int fd, int command, short kind, long long start, long long length
) noexcept nogil:
    """Returns -1 on failure, and otherwise the kind of lock that the kernel answers with."""
    cdef flock request
    memset(&request, 0, sizeof(request))
    request.l_type, request.l_start, request.l_len = kind, start, length
    return -1 if fcntl(fd, command, &request) < 0 else request.l_type


cdef bint _try_lock(int fd, short kind, long long start, long long length) except -1:
    if set_lock(fd, F_OFD_SETLK, kind, start, length) >= 0:
        return True
    return False if C.errno in (C.EAGAIN, C.EACCES) else fail("fcntl")


def try_read_lock(int fd, long long start):
    return _try_lock(fd, F_RDLCK, start, 1)


def try_write_lock(int fd, long long start, long long length=1):
    return _try_lock(fd, F_WRLCK, start, length)


def unlock(int fd, long long start, long long length=1):
    _try_lock(fd, F_UNLCK, start, length)


def is_locked_by_another(int fd, long long start):
    cdef int kind = set_lock(fd, F_OFD_GETLK, F_WRLCK, start, 1)
    if kind < 0:
        fail("fcntl")
    return kind != F_UNLCK


# Descriptors that a forked child must not keep.

cdef set _open = set()
cdef unsigned long epoch = 0  # How many forks this process descends from.


cdef class Descriptor:
    """An open file that closes with this object, and in a forked child at once.

    A child that kept its parent's sockets and leases would make a dead parent seem alive.
    """

    def __cinit__(self, int fd):
        self.number, self.epoch = fd, epoch
        _open.add(fd)

    def __dealloc__(self):
        _close(self)

    cdef int get(self) noexcept:
        return self.number if self.epoch == epoch else -1

    def fileno(self):
        """The descriptor, or -1 once it is closed."""
        return self.get()

    cpdef close(self):
        _close(self)


cdef void _close(Descriptor descriptor) noexcept:
    if descriptor.number >= 0 and descriptor.epoch == epoch:
        _open.discard(descriptor.number)
        close_fd(descriptor.number)
    descriptor.number = -1


cdef void begin_epoch() noexcept:
    """Call this in a forked child, before any Python code runs."""
    global epoch
    epoch += 1
    while _open:
        close_fd(_open.pop())
