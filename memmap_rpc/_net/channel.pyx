"""What a runtime needs of a connection, whether that stays within the host or not."""

from memmap_rpc.errors import BrokenError, ClosedError, PeerError

from memmap_rpc._memory.waits cimport is_readable

VERSION = 4
KEY_CURE = (
    "Give all of them the same MEMMAP_RPC_KEY, or copy the file ~/.config/memmap_rpc/key from one "
    "host to the others."
)
NO_SOCKET = "This process could not open a socket. Raise ulimit -n."


class CutOffError(ClosedError, PeerError):
    """This process closed the connection."""


def other_version(theirs):
    return (
        f"The peer speaks version {theirs} of memmap_rpc's protocol, and this process version "
        f"{VERSION}. Install the same release for both."
    )


cdef class Channel:
    """Messages arrive whole, once, and in order, until either end closes it."""

    def watch(self, executor, callback):
        """Have a thread of the executor call `callback` when there may be news. Returns a key."""
        raise NotImplementedError

    cdef put(self, Message message, double deadline):
        """Send a message, which may lie unread until `wake`. This may raise TimeoutError."""
        raise NotImplementedError

    cdef bint try_put(self, Message message) except -1:
        """The same, but False where that would wait. The message can then be put at any time."""
        raise NotImplementedError

    cdef void wake(self) noexcept:
        """Make sure that the other end reads all that has been put."""

    cdef bint is_drained(self) noexcept:
        """Whether the other end is known to have read all that was sent."""
        return False

    cdef object has_started(self, uint64_t id, bint is_async):
        """Whether the other end has begun to run a call. None if this end cannot tell."""
        return None

    cdef pump(self):
        """Take note of the news. Read the messages afterwards, since no second call may come."""

    cdef bint may_have_news(self) noexcept nogil:
        if self.is_far:
            return is_readable(self.news_fd)
        return self.incoming is not None and self.incoming.has_record()

    cdef look(self):
        """Take in what has made `news_fd` readable."""

    cdef bint has_record(self) noexcept:
        return False

    cdef bint arm(self) noexcept:
        """Ask to be told of news. Returns whether an urgent message is there already."""
        return self.has_record()

    cdef void disarm(self) noexcept:
        pass

    cdef Delivery take(self):
        """The next message, or None. After an error, the channel is of no more use."""
        raise NotImplementedError

    cdef bint is_closed(self) noexcept:
        """Whether this end has closed it. In a forked child, it has."""
        return True

    cdef object ending(self):
        if self.is_closed():
            return CutOffError("This process has closed the connection.")
        return BrokenError(self.refusal or "The other process has closed the connection.")

    def refuse(self, error):
        """Close the channel, and tell the other end why."""
        raise NotImplementedError

    cpdef close(self):
        """The other end can still read all that was sent."""
        raise NotImplementedError
