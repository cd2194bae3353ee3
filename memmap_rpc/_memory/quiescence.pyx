"""Moving a buffer at a moment when no other thread of the program can be writing to it.

A torch operation takes a tensor's address, lets go of the GIL, and then writes there. So a move
keeps the GIL, which stops new operations from starting, and waits until those that had started are
over. A thread has finished its operation once it sleeps, as it does when it wants the GIL back.
The exception is a thread that sleeps inside OpenMP, waiting for its helpers.

Once it has begun, a move runs no Python code, which could hand the GIL to another thread.
"""

import functools
import re
import sys

from libc.stdio cimport snprintf
from libc.stdlib cimport strtoull
from libc.string cimport memcpy, strrchr
from posix.fcntl cimport O_CLOEXEC, O_RDONLY, open as open_file
from posix.unistd cimport close, read, usleep

from memmap_rpc._util import private

from memmap_rpc._memory.libc cimport PyGC_Disable, PyGC_Enable
from memmap_rpc._memory.waits cimport now


cdef extern from "<pthread.h>" nogil:
    ctypedef unsigned long pthread_t
    pthread_t pthread_self()
    int pthread_getcpuclockid(pthread_t thread, int* clock)


def move(tensor, storage, other, double patience):
    """Copy the storage of `tensor` into `other` and swap their buffers, while other threads rest.

    Returns False, having done neither, if they do not come to rest within `patience` seconds.
    """
    cdef list openmp = _openmp_code()
    cdef double deadline = now() + patience
    cdef size_t nbytes = storage.nbytes()
    # The usual result of a computation is all of its storage, has no views, and was never changed
    # in place. So no operation that is under way can be writing to it, unless it is the first.
    cdef bint is_new = tensor.nbytes == nbytes and not tensor.is_inference() and not tensor._version
    cdef bint was_collecting = PyGC_Disable()
    try:
        is_new &= private.storage_use_count(storage._cdata) == 2  # `tensor` and `storage`.
        frames = {} if is_new else sys._current_frames()  # By each thread that runs Python code.
        for thread in frames:
            while <pthread_t>thread != pthread_self() and _is_computing(thread, openmp):
                if now() > deadline:
                    return False
                usleep(20)
        if nbytes:
            memcpy(<void*><size_t>other.data_ptr(), <void*><size_t>storage.data_ptr(), nbytes)
        storage._swap_data_ptr_(other)
        return True
    finally:
        if was_collecting:
            PyGC_Enable()


@functools.cache
def _openmp_code():
    """The ranges of addresses that OpenMP's libraries occupy. Torch has loaded its own."""
    with open("/proc/self/maps", "rb") as maps:
        found = re.findall(rb"(?m)^(\w+)-(\w+) r-x.*/lib[gi]?omp[^/\n]*$", maps.read())
    return [range(int(start, 16), int(stop, 16)) for start, stop in found]


cdef int _kernel_id(pthread_t thread) noexcept:
    cdef int clock = -1
    pthread_getcpuclockid(thread, &clock)
    return ~(clock >> 3)  # Linux makes the id of a thread's clock from that of the thread.


cdef bint _is_computing(pthread_t identity, list openmp) except -1:
    cdef int thread = _kernel_id(identity)
    cdef char text[512]
    cdef char* field
    # "1234 (name) S ...", where S stands for asleep.
    if not _read_about(thread, "stat", text, sizeof(text)):
        return True
    field = strrchr(text, c")")
    if field == NULL or field[2] != c"S":
        return True
    # "running", or a system call whose last field is the address that it was made from.
    if not _read_about(thread, "syscall", text, sizeof(text)):
        return False  # Some sandboxes have no such file.
    field = strrchr(text, c" ")
    if field == NULL:
        return True
    address = strtoull(field, NULL, 16)
    return any([address in code for code in openmp])


cdef bint _read_about(int thread, const char* name, char* text, size_t size) noexcept:
    snprintf(text, size, "/proc/self/task/%d/%s", thread, name)
    cdef int fd = open_file(text, O_RDONLY | O_CLOEXEC)
    if fd < 0:
        return False
    cdef ssize_t count = read(fd, text, size - 1)
    close(fd)
    text[max(count, 0)] = 0
    return count > 0
