"""Checking that all ranks mean the same collective, before any of them takes any data.

Every rank sees every header and comes to the same verdict, so after a mismatch all are still in
step.
"""

import itertools
import zlib

import torch

from memmap_rpc.collectives.arithmetic import OPERATIONS

# A dtype goes by the hash of its name, which is the same in every release of torch.
cdef dict CODES = {
    dtype: zlib.crc32(str(dtype).encode())
    for dtype in vars(torch).values()
    if type(dtype) is torch.dtype
}


cdef uint32_t code_of(dtype) except? 0:
    return CODES.get(dtype, 0)


cdef Verdict judge(Header** headers, int ranks) noexcept nogil:
    cdef Verdict verdict = Verdict(True, False, True, 0)
    cdef Header* first = headers[0]
    cdef Header* header
    cdef int64_t sent
    cdef int sender, receiver
    for sender in range(ranks):
        header = headers[sender]
        verdict.is_agreed &= (
            header.kind == first.kind and header.op == first.op and header.root == first.root
            and header.dtype == first.dtype and header.nbytes == first.nbytes
        )
        verdict.has_zero_copy |= header.is_zero_copy
        for receiver in range(ranks):
            sent = sends_of(header)[receiver]
            verdict.is_agreed &= sent == expects_of(headers[receiver], ranks)[sender]
            verdict.is_all_zero_copy &= header.is_zero_copy != 0 or sent == 0
            verdict.largest = max(verdict.largest, sent)
    return verdict


cdef str complaint(Header** headers, tuple labels):
    cdef int ranks = len(labels), rank, sender, receiver
    callers = {}
    for rank in range(ranks):
        callers.setdefault(_describe(headers[rank]), []).append(str(labels[rank]))
    if len(callers) == 1:
        item = getattr(_dtype_of(headers[0]), "itemsize", 1)
        for sender, receiver in itertools.product(range(ranks), repeat=2):
            sent = sends_of(headers[sender])[receiver]
            if sent != (expected := expects_of(headers[receiver], ranks)[sender]):
                return (
                    f"The ranks disagree on a size in {_describe(headers[0])}: rank "
                    f"{labels[sender]} sends {sent // item} elements to rank {labels[receiver]}, "
                    f"which expects {expected // item}."
                )
    each = [f"rank {', '.join(names)} called {call}" for call, names in callers.items()]
    return f"The ranks disagree: {'; '.join(each)}."


cdef _dtype_of(const Header* header):
    return {code: dtype for dtype, code in CODES.items()}.get(header.dtype)


cdef str _describe(const Header* header):
    if header.kind == COALESCED:
        return f"{header.root} coalesced calls, whose sizes hash to {header.nbytes:08x}"
    name, dtype = (<object><Kind>header.kind).name.lower(), _dtype_of(header)
    details = {
        "dtype": dtype,
        "size": None if header.nbytes < 0 else header.nbytes // getattr(dtype, "itemsize", 1),
        "op": [None, *OPERATIONS][header.op],
        "root": None if header.root < 0 else header.root,
    }
    given = ", ".join([f"{key}={value}" for key, value in details.items() if value is not None])
    return f"{name}({given})" if given else name
