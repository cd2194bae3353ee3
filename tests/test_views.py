"""A chain of views and a remote in-place op give exactly what they give locally."""

import warnings

import torch
from harness import CALLS, identity, via_sync, world
from hypothesis import given, settings
from hypothesis import strategies as st
from tensordict import MemoryMappedTensor

import memmap_rpc
from memmap_rpc._memory import CAN_MOVE

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)

DTYPES = sorted(
    {dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
    - {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4},
    key=str,
)
ARITHMETIC = [torch.uint8, torch.int16, torch.int64, torch.bfloat16, torch.float, torch.cfloat]

VIEWS = [
    lambda t, i, j: t.transpose(i % t.ndim, j % t.ndim),
    lambda t, i, j: t.narrow(i % t.ndim, 0, j % (t.shape[i % t.ndim] + 1)),
    lambda t, i, j: t[i % 3 :: 1 + j % 3],
    lambda t, i, j: t[..., i % 3 :],
    lambda t, i, j: t.select(i % t.ndim, j % t.shape[i % t.ndim]),
    lambda t, i, j: t.unsqueeze(i % (t.ndim + 1)),
    lambda t, i, j: t.view(-1),
    lambda t, i, j: t.view(torch.uint8),
    lambda t, i, j: t.diagonal(j % 2),
    lambda t, i, j: t.unfold(0, 2, 2),
    lambda t, i, j: t.chunk(2, i % t.ndim)[-1],
    lambda t, i, j: t.split(2, i % t.ndim)[0],
    lambda t, i, j: t.unbind(0)[-1],
    lambda t, i, j: t.conj(),
    lambda t, i, j: t.imag,
    lambda t, i, j: torch.view_as_real(t),
]
WRITES = [
    lambda t: t.add_(3),
    lambda t: t.mul_(2),
    lambda t: t.copy_(torch.arange(t.numel()).view(t.shape)),
    lambda t: t.zero_(),
]
ORIGINS = [
    torch.clone,
    lambda t: memmap_rpc.share(t.clone()),
    lambda t: memmap_rpc.empty(t.shape, dtype=t.dtype).copy_(t),
    MemoryMappedTensor.from_tensor,
    lambda t: t.clone().share_memory_(),
]

chains = st.lists(
    st.tuples(st.integers(0, len(VIEWS) - 1), st.integers(0, 9), st.integers(0, 9)), max_size=5
)
shapes = st.lists(st.integers(1, 6), min_size=1, max_size=4)


def follow(tensor, chain):
    for view, i, j in chain:
        try:
            tensor = VIEWS[view](tensor, i, j)
        except (RuntimeError, IndexError, TypeError, ZeroDivisionError):
            continue  # This view does not exist for such a tensor.
    return tensor


def distinct(shape, dtype):
    values = torch.arange(torch.Size(shape).numel()).view(shape) % 97
    return (values * (1 + 2j) if dtype.is_complex else values).to(dtype)


def write(tensor, chain, operation):
    return WRITES[operation](follow(tensor, chain))


@world(threshold=0)
def test_remote_write_through_any_view_equals_the_local_one():
    @seeded
    @given(
        shapes,
        st.sampled_from(ARITHMETIC),
        st.sampled_from(ORIGINS),
        chains,
        chains,
        st.integers(0, len(WRITES) - 1),
        st.sampled_from(CALLS),
    )
    def check(shape, dtype, origin, before, after, operation, call):
        local = distinct(shape, dtype)
        remote = origin(local)
        expected = write(follow(local, before), after, operation)
        result = call(1, write, follow(remote, before), after, operation)
        # Writing bytes can make a NaN.
        torch.testing.assert_close(
            (remote, result), (local, expected), rtol=0, atol=0, equal_nan=True
        )

    via_sync(1, warnings.filterwarnings, "ignore", ".*still keeps")
    check()


def write_to_copies(views, operation):
    WRITES[operation](views[0].data)
    return views


@world()
def test_copied_views_keep_their_values_and_their_aliases():
    @seeded
    @given(
        st.one_of(shapes, st.just([70, 60, 50])),
        st.sampled_from(ARITHMETIC),
        st.lists(chains, min_size=1, max_size=3),
        st.integers(0, len(WRITES) - 1),
    )
    def check(shape, dtype, several, operation):
        source, local = distinct(shape, dtype), distinct(shape, dtype)
        views = memmap_rpc.by_value([follow(source, chain) for chain in several])
        results = via_sync(1, write_to_copies, views, operation)
        expected = write_to_copies([follow(local, chain) for chain in several], operation)
        assert all(map(torch.equal, results, expected))
        assert torch.equal(source, distinct(shape, dtype))

    check()


def invert_bits(tensor):
    tensor.view(torch.uint8).bitwise_not_()
    return tensor


def bits(tensor):
    """The bytes of a matrix, whatever its dtype and strides."""
    size = tensor.itemsize
    raw = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    strides = [stride * size for stride in tensor.stride()]
    return raw.as_strided((*tensor.shape, size), (*strides, 1), tensor.storage_offset() * size)


@world()
def test_every_dense_dtype_crosses_bit_for_bit():
    for rank in (0, 1):
        via_sync(rank, warnings.filterwarnings, "ignore", ".*Complex.* is experimental")
    torch.manual_seed(0)
    for dtype in DTYPES:
        for rows in (4, 1 << 15):
            raw = torch.randint(2 if dtype is torch.bool else 256, (rows, 64), dtype=torch.uint8)
            tensor = raw.view(dtype)
            for view in (tensor, tensor.t(), tensor[:, :1], tensor[:1].expand(3, -1)):
                back = via_sync(1, identity, memmap_rpc.by_value(view))
                assert back.dtype == dtype and torch.equal(bits(back), bits(view))
            expected = ~raw
            assert via_sync(1, invert_bits, shared := memmap_rpc.share(tensor)).dtype == dtype
            assert torch.equal(raw if CAN_MOVE else shared.view(torch.uint8), expected)
