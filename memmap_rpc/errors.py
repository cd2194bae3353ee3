"""What memmap_rpc raises and warns.

The errors are RuntimeErrors, as torch's own RPC failures are, so existing handlers catch them.
"""


class MemmapRpcError(RuntimeError):
    """The base of every error below."""


class SharingError(MemmapRpcError):
    """A tensor cannot be passed in the way that the sharing rule promises."""


class OutOfMemoryError(SharingError):
    """The machine, the cgroup or `max_bytes` leaves no room for a block of shared memory."""


class PeerError(MemmapRpcError):
    """Another process died, failed, or sent something that makes no sense."""


class BrokenError(PeerError):
    """Another process died, shut down or left, and so broke a call or a group."""


class ClosedError(MemmapRpcError):
    """This process itself has closed the thing that it is using.

    Each such error is also of the class that is raised when another process does the closing: a
    PeerError, a BrokenWorldException or Stopped.
    """


class MismatchError(MemmapRpcError):
    """The ranks of a group disagree on an operation. Nothing was written, and they can go on."""


class UnsupportedError(MemmapRpcError):
    """This platform or this release of torch lacks something that memmap_rpc needs."""


class FormatError(MemmapRpcError):
    """A file is damaged, is of another kind, or needs a newer release."""


class Stopped(MemmapRpcError):
    """A holder stopped this replay buffer, or this holder closed it."""


class SharingWarning(UserWarning):
    """A call works, but probably does not share what its author thinks it shares."""
