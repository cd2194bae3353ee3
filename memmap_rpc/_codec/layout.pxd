# The body of a message:
#
#     | Sizes | pieces | views | inline data | payload |
#
# Each piece becomes one storage, and each view one tensor. The payload is the encoded value, and
# refers to tensors by their position. Numbers are little-endian, as on every supported machine.
# If some tensors must land on accelerators, the payload starts with PLACED and a list of those.

from libc.stdint cimport int64_t, uint16_t, uint32_t, uint64_t


cdef enum:
    PLACED = 0x7F  # No encoded value starts with this byte.


cdef struct Sizes:
    uint32_t pieces, views
    uint64_t view_bytes, inline_bytes


cdef struct Piece:
    uint64_t source
    uint64_t loan  # The lender's id for it, or 0 if it is not lent.
    uint64_t position  # An offset in the inline data, or the index of a region or a buffer.
    uint64_t nbytes


cdef enum:  # The source of a piece.
    INLINE
    FAR_FILE  # In a file, which a line of the inline data describes.
    ATTACHED  # In a buffer that came with the message from another host.
    BROUGHT  # In a tensor that another transport brings.
    SNAPSHOT
    SHARED
    IN_PLACE  # The lender's own memory.
    MIRROR  # A lent copy, which its digests follow.


cdef struct View:  # The shape and then the strides follow it.
    uint32_t piece, dtype
    uint16_t flags, reason
    uint32_t ndim
    int64_t offset


cdef enum:  # The flags of a view.
    REQUIRES_GRAD = 1
    CONJUGATE = 2
    NEGATIVE = 4
    AS_PLAIN = 8  # Shared or lent, but no MemoryMappedTensor: a Parameter is made of it.
    ALONE = 16  # The only view of an inline piece, and as large.
    CARRIED = 32  # Another transport brings it. In place of a piece, it has its index there.
