# cython: cdivision=True, boundscheck=False, wraparound=False
"""The collectives, each a few steps on a staging buffer. Every interface ends here.

Sources pass a piece at a time. The first step also carries the headers, which are judged before
anything is written. A collective can be put aside between two steps, and go on in another thread.
"""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from libc.string cimport memset

from memmap_rpc.collectives.agreement cimport (
    code_of, complaint, expects_of, judge, places_of, sends_of,
)

from memmap_rpc.collectives import flat as flat_module
from memmap_rpc.errors import MismatchError

cdef enum:
    # While all ranks' tensors together are this small, one step beats sharing out the arithmetic.
    ONE_STEP_BYTES = 128 << 10
    ZERO_COPY_BYTES = 512 << 10
    IMPATIENT_BYTES = 4 << 20  # A larger collective would hold up an event loop for a millisecond.
    # An output this large leaves the cache anyway. Bypassing that saves a fifth of an all_to_all.
    UNCACHED_BYTES = 16 << 20
    WIDEST_COPY = 64 << 20  # Long enough for memcpy to bypass the cache.
    LINE = 64  # Lanes and shards are multiples of a cache line, and so of every element.

cdef enum:  # Who is sent a single source, unless it is one rank.
    EVERYONE = -1
    OTHERS = -2

cdef enum:  # What the step that is under way carries.
    NOT_BEGUN
    HEADERS
    SOURCES
    SHARDS
    NOTHING_MORE
    OVER

cdef Flat NOTHING = flat_module.NOTHING


cdef class Operation:
    """What a group does in one turn."""

    cdef bint advance(self, bint is_patient) except -1:
        """Returns whether it is over. Without patience, it stops before any long wait or work."""
        raise NotImplementedError

    def run(self):
        self.advance(True)


cdef class Procedure(Operation):
    """A function that runs several collectives."""

    cdef object func, args

    def __init__(self, func, *args):
        self.func, self.args = func, args

    cdef bint advance(self, bint is_patient) except -1:
        if is_patient:
            self.func(*self.args)
        return is_patient


cpdef Collective agree(
    StagingBuffer staging, Kind kind, Reduction how=None, int64_t nbytes=-1, int root=-1
):
    """A barrier, at which the ranks compare their calls."""
    cdef Collective new = _collective(staging, kind, how, [NOTHING], [NOTHING] * staging.size)
    new.call.nbytes, new.call.root = nbytes, root
    return new


cpdef Collective exchange(
    StagingBuffer staging, Kind kind, list sources, list targets, int root=-1
):
    """Fill `targets[r]` from rank r.

    There is a source for each rank, or else one that goes to the root or, without that, to all.
    """
    cdef Collective new = _collective(staging, kind, None, sources, targets)
    new.call.dtype = code_of(_common_dtype(sources + targets))
    if root >= 0:
        new.call.root, new.receivers = staging.labels[root], root
    return new


cpdef Collective broadcast(StagingBuffer staging, Flat flat, int root):
    cdef list sources = [flat], targets = [NOTHING] * staging.size
    if staging.rank != root:
        sources[0], targets[root] = NOTHING, flat
    cdef Collective new = exchange(staging, Kind.BROADCAST, sources, targets, root)
    new.call.nbytes, new.receivers = flat.nbytes, OTHERS
    return new


cpdef Collective reduce_scatter(StagingBuffer staging, Reduction how, list sources, Flat target):
    _common_dtype([*sources, target])
    return _collective(staging, Kind.REDUCE_SCATTER, how, sources, [target] * staging.size)


cpdef Collective all_reduce(StagingBuffer staging, Reduction how, Flat flat, int root=-1):
    """Each rank reduces its own shard, and then all gather; with a `root`, only that one does."""
    cdef Kind kind = Kind.ALL_REDUCE if root < 0 else Kind.REDUCE
    cdef Collective new
    cdef int size = staging.size
    if flat.nbytes * size <= ONE_STEP_BYTES:
        target = flat if root < 0 or root == staging.rank else NOTHING
        new = _collective(staging, kind, how, [flat], [target] * size)
    else:
        shards = flat.split((flat.nbytes + size * LINE - 1) // (size * LINE) * LINE, size)
        new = _collective(staging, kind, how, shards, [shards[staging.rank]] * size)
        new.is_sharded = True
    new.call.nbytes = flat.nbytes
    if root >= 0:
        new.call.root, new.receivers = staging.labels[root], root
    return new


cdef Collective _collective(
    StagingBuffer staging, Kind kind, Reduction how, list sources, list targets
):
    cdef Collective new = Collective.__new__(Collective)
    new.staging, new.how, new.sources, new.targets = staging, how, sources, targets
    new.call.kind, new.call.nbytes, new.call.root, new.receivers = kind, -1, -1, EVERYONE
    if how is not None:
        new.call.dtype, new.call.op = code_of(how.dtype), how.number
    return new


cdef _common_dtype(list flats):
    cdef Flat flat
    dtype = None
    for flat in flats:
        if flat is not NOTHING and flat.dtype is not dtype:
            if dtype is not None:
                names = sorted([str(dtype), str(flat.dtype)])
                raise TypeError(f"One call cannot mix {' and '.join(names)}.")
            dtype = flat.dtype
    return dtype


@cython.final
cdef class Collective(Operation):
    """With a reduction, every rank has the same target, in which their parts are combined."""

    def __dealloc__(self):
        PyMem_Free(self.source_for)

    cdef bint advance(self, bint is_patient) except -1:
        if self.phase == NOT_BEGUN:
            self.total = _total(self.sources)
            if not is_patient and max(self.total, _total(self.targets)) > IMPATIENT_BYTES:
                return False
            self.begin()
        with nogil:
            if self.phase == NOT_BEGUN:
                self.stage()
                self.phase = HEADERS
            while self.phase != OVER and self.staging.wait(is_patient):
                self.proceed()
                if not is_patient and self.verdict.largest > IMPATIENT_BYTES:  # Between others.
                    break
        return self.phase == OVER

    cdef begin(self):
        cdef StagingBuffer staging = self.staging
        cdef int size = staging.size, own = staging.rank, rank
        cdef bint is_single = len(self.sources) == 1
        cdef Flat source, target
        self.source_for = <PyObject**>PyMem_Malloc(5 * 8 * size)
        if self.source_for == NULL:
            raise MemoryError
        self.target_from, self.in_place = self.source_for + size, <char**>self.source_for + 2 * size
        self.sends, self.sizes = <int64_t*>self.in_place + size, <int64_t*>self.in_place + 2 * size
        self.lane = self.width = staging.capacity // len(self.sources) & -LINE
        self.stride = 0 if is_single else self.lane
        if not self.is_sharded:
            _set_apart(self.sources, self.targets, own)
        staging.header[0] = self.call
        for rank in range(size):
            source, target = self.sources[0 if is_single else rank], self.targets[rank]
            self.source_for[rank], self.target_from[rank] = <PyObject*>source, <PyObject*>target
            self.sends[rank], self.in_place[rank] = source.nbytes, NULL
            if is_single and not (self.is_sharded or _is_among(rank, self.receivers, own)):
                self.sends[rank] = 0
            sends_of(staging.header)[rank] = self.sends[rank]
            expects_of(staging.header, size)[rank] = target.nbytes
        if self.how is None and _total(self.targets) >= UNCACHED_BYTES:
            for target in self.targets:
                target.skips_cache = True
        self.in_place[own] = <char*>(<Flat>self.source_for[own]).address
        if self.total >= ZERO_COPY_BYTES and staging.zero_copy is not None:
            self.offer_sources()

    cdef offer_sources(self):
        cdef Header* header = self.staging.header
        cdef int64_t* places = places_of(header, self.staging.size)
        if (offer := self.staging.zero_copy.offer(self.sources, self.total)) is not None:
            header.is_zero_copy = self.call.is_zero_copy = True
            header.announced, header.is_fresh_start = offer.announced, offer.is_fresh_start
            for rank in range(self.staging.size):
                places[2 * rank], places[2 * rank + 1] = offer.places[rank % len(offer.places)]

    cdef find_sources(self):
        cdef StagingBuffer staging = self.staging
        cdef Header* header
        cdef int64_t* place
        self.segments = []
        for rank in range(staging.size):
            header = staging.headers[rank]
            if header.is_zero_copy and rank != staging.rank:
                place = places_of(header, staging.size) + 2 * staging.rank
                self.segments.append(segment := staging.zero_copy.segment(
                    staging.members[rank], place[0], header.announced, header.is_fresh_start
                ))
                self.in_place[rank] = <char*><size_t>segment.address + place[1]

    cdef int proceed(self) except -1 nogil:
        """A step is over. Work until the next one is published, or until all is done."""
        if self.phase == HEADERS:
            self.verdict = judge(self.staging.headers, self.staging.size)
            if self.verdict.has_zero_copy or not self.verdict.is_agreed:
                with gil:
                    self.find_sources()  # Even after a mismatch, to stay in step.
                    if not self.verdict.is_agreed:
                        raise MismatchError(complaint(self.staging.headers, self.staging.labels))
            if self.verdict.is_all_zero_copy:
                self.width = WIDEST_COPY if self.how is None else self.staging.capacity
            self.phase = SOURCES
        while self.phase != NOTHING_MORE:
            if self.phase == SHARDS:
                self.gather_shards()
            else:
                self.consume()
                if self.phase == SHARDS:
                    return 0
            self.start, self.phase = self.start + self.width, SOURCES
            if self.start >= self.verdict.largest:
                break
            if not self.verdict.is_all_zero_copy:
                return self.stage()
        if self.phase == NOTHING_MORE or not self.verdict.has_zero_copy:
            self.phase = OVER
            return 0
        self.phase = NOTHING_MORE  # An owner may change its tensor as soon as it returns.
        memset(self.sizes, 0, 8 * self.staging.size)
        return self.staging.publish(0, self.sizes, False)

    cdef int64_t piece_of(self, int64_t nbytes) noexcept nogil:
        return max(0, min(nbytes - self.start, self.width))

    cdef int stage(self) except -1 nogil:
        """Publish the next piece of each source, unless it is read in place."""
        cdef int rank
        cdef bint is_staged = self.call.is_zero_copy
        for rank in range(self.staging.size):
            self.sizes[rank] = self.piece_of(self.sends[rank])
            if self.sizes[rank] and self.in_place[rank] != NULL and rank == self.staging.rank:
                continue
            if self.sizes[rank] and not is_staged:
                (<Flat>self.source_for[rank]).copy_out(
                    self.start, self.sizes[rank], self.staging.outbox + rank * self.stride
                )
                is_staged = not self.stride
        return self.staging.publish(self.stride, self.sizes, self.phase == NOT_BEGUN)

    cdef int consume(self) except -1 nogil:
        """Take in the current piece of each rank's source."""
        cdef int size = self.staging.size, own = self.staging.rank, rank, turn
        cdef char** parts = self.staging.parts
        cdef char* outbox = self.staging.outbox
        cdef size_t address = (<Flat>self.target_from[own]).address
        cdef int64_t nbytes = self.piece_of((<Flat>self.target_from[own]).nbytes)
        for rank in range(size):
            if self.in_place[rank] != NULL:
                parts[rank] = self.in_place[rank] + self.start
        if self.how is None:
            for turn in range(size):  # Our own first, while it is in the cache.
                rank = (own + turn) % size
                nbytes = self.piece_of((<Flat>self.target_from[rank]).nbytes)
                (<Flat>self.target_from[rank]).copy_in(self.start, nbytes, parts[rank])
            return 0
        if address and not self.is_sharded:
            return self.how.combine(<char*>address + self.start, parts, size, nbytes)
        self.how.combine(outbox, parts, size, nbytes)
        if self.is_sharded:
            for rank in range(size):
                self.sizes[rank] = nbytes * _is_among(rank, self.receivers, own)
            self.staging.publish(0, self.sizes, False)
            self.phase, nbytes = SHARDS, self.sizes[own]
        return (<Flat>self.target_from[own]).copy_in(self.start, nbytes, outbox)

    cdef int gather_shards(self) except -1 nogil:
        cdef int own = self.staging.rank, rank
        for rank in range(self.staging.size if _is_among(own, self.receivers, own) else 0):
            if rank != own:
                (<Flat>self.source_for[rank]).copy_in(
                    self.start, self.piece_of(self.sends[rank]), self.staging.parts[rank]
                )
        return 0


cdef int64_t _total(list flats) noexcept:
    cdef int64_t nbytes = 0
    for flat in flats:
        nbytes += (<Flat>flat).nbytes
    return nbytes


cdef inline bint _is_among(int rank, int receivers, int own) noexcept nogil:
    return receivers == EVERYONE or receivers == rank or (receivers == OTHERS and rank != own)


cdef _set_apart(list sources, list targets, int own):
    """Put a copy in place of each source that a target would overwrite before it was read."""
    cdef Flat source, target
    cdef size_t first, end, low, high
    cdef Py_ssize_t position
    cdef bint is_own
    for position in range(len(sources)):
        source = sources[position]
        first, end = source.bounds()
        is_own = source.address and (len(sources) == 1 or position == own)
        for target in targets:
            low, high = target.bounds()
            if low < end and first < high:
                if not (is_own and target is targets[own] and target.address == source.address):
                    sources[position] = source.private_copy()
                    break
