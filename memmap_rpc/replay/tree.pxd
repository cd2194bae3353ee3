# Trees of fan-out 8 over a buffer's slots, which any number of processes update without a lock.
#
# The leaves are the truth. Whoever changes one recomputes each node above it from that node's
# children, and repeats that until the node needs no change. So a stale value, such as that of a
# process that was stopped, is corrected by the same process. If that one is killed, the next
# update on the path corrects it. Nothing is updated by a difference, so rounding never adds up.

from libc.stdint cimport uint64_t
from libc.string cimport memcpy

from memmap_rpc._memory.waits cimport full_fence, load64, prefetch, store64
from memmap_rpc.replay.stamps cimport is_row


cdef enum:
    MAX_DEPTH = 11  # For 2**32 slots.
    # A priority's leaf is a float64 whose lowest bits are the lap in which its row was
    # written. So an update that comes late fails, and does not land on a newer row.
    LAP_BITS = 0xFFF


cdef enum Fold:
    COUNT  # Of the stamps that hold a row.
    SUM  # Of the priorities' leaves.
    LEAST  # The least of those above 0, or 0.


cdef struct Tree:
    Fold fold
    int depth
    uint64_t* levels[MAX_DEPTH + 1]  # From the leaves to the root, each padded to a multiple of 8.
    uint64_t sizes[MAX_DEPTH + 1]


cdef inline double as_double(uint64_t bits) noexcept nogil:
    cdef double value
    memcpy(&value, &bits, 8)
    return value


cdef inline uint64_t as_bits(double value) noexcept nogil:
    cdef uint64_t bits
    memcpy(&bits, &value, 8)
    return bits


cdef inline uint64_t mask_of(int level) noexcept nogil:
    """The bits of an entry of this level that make up its value."""
    return ~<uint64_t>(0 if level else LAP_BITS)


cdef inline uint64_t root(const Tree* tree) noexcept nogil:
    return load64(tree.levels[tree.depth])


cdef inline uint64_t folded(const Tree* tree, int level, uint64_t node) noexcept nogil:
    cdef const uint64_t* children = tree.levels[level - 1] + 8 * node
    cdef uint64_t mask = mask_of(level - 1), result = 0
    cdef double left = 0, right = 0
    cdef int i
    if tree.fold == COUNT:
        for i in range(8):
            result += <uint64_t>is_row(children[i]) if level == 1 else children[i]
        return result
    if tree.fold == SUM:
        for i in range(4):
            left += as_double(children[i] & mask)
            right += as_double(children[i + 4] & mask)
        return as_bits(left + right)
    result -= 1  # Floats that are not negative order as their bits, and 0 - 1 is the largest.
    for i in range(8):
        result = min(result, (children[i] & mask) - 1)
    return result + 1


cdef inline void settle(const Tree* tree, int level, uint64_t node) noexcept nogil:
    cdef uint64_t value = folded(tree, level, node)
    while value != load64(tree.levels[level] + node):
        store64(tree.levels[level] + node, value)
        full_fence()
        value = folded(tree, level, node)


cdef inline void refresh(const Tree* tree, uint64_t first, uint64_t last) noexcept nogil:
    """Account for changes to the leaves from `first` to `last`."""
    cdef int level
    cdef uint64_t node
    full_fence()
    for level in range(1, tree.depth + 1):
        first, last = first >> 3, last >> 3
        for node in range(first, last + 1):
            settle(tree, level, node)


cdef inline void refresh_each(const Tree* tree, const uint64_t* slots, size_t count) noexcept nogil:
    cdef int level
    cdef uint64_t i
    full_fence()
    for level in range(1, tree.depth + 1):
        if tree.sizes[level] <= count:
            for i in range(tree.sizes[level]):
                settle(tree, level, i)
            continue
        for i in range(count):
            prefetch(tree.levels[level] + (slots[i] >> 3 * level))
        for i in range(count):
            settle(tree, level, slots[i] >> 3 * level)


cdef inline void descend(
    const Tree* sums, double* uniform, uint64_t* slots, size_t count
) noexcept nogil:
    """Turn numbers in [0, 1) into slots, in proportion to the leaves.

    A node that overstates its children is corrected, and the number that found it gives the slot
    -1. All go down one level at a time, so that their misses of the cache overlap.
    """
    cdef double total = as_double(root(sums))
    cdef double before[9]
    cdef const uint64_t* children
    cdef uint64_t mask, lost = <uint64_t>-1
    cdef int level, child, passed
    cdef size_t i
    before[0] = 0
    for i in range(count):
        uniform[i], slots[i] = uniform[i] * total, 0
    for level in range(sums.depth - 1, -1, -1):
        mask = mask_of(level)
        for i in range(count):
            if slots[i] == lost:
                continue
            children, passed = sums.levels[level] + 8 * slots[i], 0
            for child in range(8):
                before[child + 1] = before[child] + as_double(children[child] & mask)
                passed += before[child + 1] <= uniform[i]
            if passed == 8 or 8 * slots[i] + passed >= sums.sizes[level]:
                refresh(sums, slots[i] << 3 * (level + 1), slots[i] << 3 * (level + 1))
                slots[i] = lost
                continue
            uniform[i] -= before[passed]
            slots[i] = 8 * slots[i] + passed
            if level:
                prefetch(sums.levels[level - 1] + 8 * slots[i])
