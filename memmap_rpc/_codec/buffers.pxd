# Writing bytes to a buffer that grows, and reading them with every length checked.

from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.string cimport memcpy


cdef struct Writer:
    char* data
    size_t size, capacity


cdef inline int write(Writer* writer, const void* source, size_t nbytes) except -1:
    cdef char* grown
    if writer.size + nbytes > writer.capacity:
        grown = <char*>PyMem_Realloc(writer.data, 2 * writer.size + nbytes + 400)
        if grown == NULL:
            raise MemoryError
        writer.data, writer.capacity = grown, 2 * writer.size + nbytes + 400
    if nbytes:
        memcpy(writer.data + writer.size, source, nbytes)
    writer.size += nbytes
    return 0


cdef inline void free_writer(Writer* writer) noexcept:
    PyMem_Free(writer.data)


cdef struct Reader:
    const char* data
    size_t left


cdef inline int malformed(str why) except -1:
    from memmap_rpc.errors import PeerError

    raise PeerError(f"Refused a malformed message: {why}.")


cdef inline const char* skip(Reader* reader, size_t nbytes) except NULL:
    """Pass over some bytes, and return where they are."""
    if nbytes > reader.left:
        malformed("it is shorter than it says")
    reader.data += nbytes
    reader.left -= nbytes
    return reader.data - nbytes


cdef inline int read(Reader* reader, void* target, size_t nbytes) except -1:
    """Numbers are checked on this private copy, since the sender can write the original."""
    memcpy(target, skip(reader, nbytes), nbytes)
    return 0
