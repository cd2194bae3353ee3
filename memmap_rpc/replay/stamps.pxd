# The stamp of a slot says what is in it. Its low three bits are a kind. The others are the row's
# key or, while the slot is being written, the writer's number. docs/formats.md has the same.

from libc.stdint cimport uint64_t


cdef enum:
    EMPTY
    WRITING
    STEP  # More rows of its episode, or of its `extend` call, are to follow.
    LAST  # The last row of a truncated episode, or of an `add` or `extend` call.
    TERMINAL
    FINAL  # What was seen after the last step. It is never drawn, and does not count as a row.


cdef inline uint64_t too_late() noexcept nogil:
    """A bit in the stamp of a slot that is being written. Its row must take another key."""
    return <uint64_t>1 << 63


cdef inline uint64_t writer_of(uint64_t stamp) noexcept nogil:
    return (stamp & ~too_late()) >> 3


cdef inline uint64_t stamp_of(uint64_t key, int kind) noexcept nogil:
    return key << 3 | kind


cdef inline uint64_t key_of(uint64_t stamp) noexcept nogil:
    return stamp >> 3


cdef inline int kind_of(uint64_t stamp) noexcept nogil:
    return stamp & 7


cdef inline bint is_row(uint64_t stamp) noexcept nogil:
    return STEP <= kind_of(stamp) <= TERMINAL


cdef inline bint holds(uint64_t stamp, uint64_t key) noexcept nogil:
    return key_of(stamp) == key and kind_of(stamp) > WRITING
