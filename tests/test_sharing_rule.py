"""Each row of the sharing rule, by each way of calling."""

import warnings

import numpy as np
import pytest
import torch
from harness import (
    CALLS,
    MIB,
    TORCHS,
    add_one,
    fragile_world,
    get_kept,
    identity,
    keep,
    kept,
    kept_total,
    large,
    moving,
    rpc,
    total,
    via_sync,
    world,
)
from tensordict import MemoryMappedTensor

import memmap_rpc
from memmap_rpc import by_value, is_shared, share
from memmap_rpc._memory import CAN_MOVE
from memmap_rpc.errors import SharingError, SharingWarning


def describe(x):
    return isinstance(x, MemoryMappedTensor), is_shared(x)


def add_one_unseen(x):
    """A write that torch's version counter misses, so that no warning is due."""
    x.data.add_(1)


def shared_tensors(folder):
    yield share(torch.zeros(6))
    yield memmap_rpc.zeros(6)
    yield memmap_rpc.empty(2, 3).zero_()
    yield memmap_rpc.zeros(6, path=folder / f"ours{len(list(folder.iterdir()))}")
    yield MemoryMappedTensor.zeros(6)
    yield MemoryMappedTensor.zeros(6, filename=folder / f"named{len(list(folder.iterdir()))}")
    if CAN_MOVE:
        yield MemoryMappedTensor(torch.zeros(6))
    yield torch.zeros(6).share_memory_()


@world()
def test_shared_argument_is_the_same_memory_at_any_size(tmp_path):
    for call in CALLS:
        for tensor in shared_tensors(tmp_path):
            call(1, add_one, tensor)
            call(1, add_one, x=tensor.view(-1).narrow(0, 2, 2))
            assert tensor.view(-1).tolist() == [1, 1, 2, 2, 1, 1]
            assert call(1, describe, tensor) == (True, True)


@world()
def test_view_of_a_mapped_tensor_is_shared_even_if_that_was_never_sent(tmp_path):
    named = MemoryMappedTensor.zeros(2, 3, filename=tmp_path / "named")
    for tensor in (MemoryMappedTensor.zeros(2, 3), named):
        view = tensor.t()
        assert type(view) is torch.Tensor
        via_sync(1, add_one, view[2])
        assert tensor.tolist() == [[0, 0, 1], [0, 0, 1]]


def keep_shared():
    kept["x"] = memmap_rpc.zeros(3)
    return kept["x"]


@world()
def test_shared_result_is_the_same_memory():
    for call in CALLS:
        result = call(1, keep_shared)
        assert describe(result) == (True, True)
        result += 2
        assert via_sync(1, kept_total) == 6


def keep_large():
    kept["x"] = large(1)
    return kept["x"]


@world()
def test_large_result_is_a_private_snapshot():
    for call in CALLS:
        result = call(1, keep_large)
        assert type(result) is torch.Tensor and not is_shared(result)
        result += 1
        assert via_sync(1, kept_total) == result.numel()
    assert via_sync(1, memmap_rpc.stats).bytes_copied == len(CALLS) * MIB


def lend_kept():
    kept["x"] = large()
    for _ in range(3):
        via_sync(0, total, kept["x"])


@world()
def test_having_been_lent_does_not_make_a_result_live():
    via_sync(1, lend_kept)
    for call in CALLS:
        call(1, get_kept).add_(1)
    assert via_sync(1, kept_total) == 0


@world()
def test_snapshot_can_be_lent_or_shared_in_turn():
    snapshot = via_sync(1, keep_large)
    for _ in range(3):
        via_sync(1, add_one, snapshot)
    address = snapshot.data_ptr()
    via_sync(1, add_one, share(snapshot)[:1])
    assert snapshot[:2].tolist() == [5, 4] and snapshot.data_ptr() == address
    assert memmap_rpc.stats().bytes_copied == MIB and via_sync(1, kept_total) == snapshot.numel()


def shared_by_value():
    return by_value(keep_shared())


def write_to_second(first, second):
    second += 1
    return is_shared(first), is_shared(second)


@world()
def test_by_value_is_a_copy_whatever_the_tensor():
    for call in CALLS:
        for tensor in (torch.zeros(3), large(), memmap_rpc.zeros(3), MemoryMappedTensor.zeros(3)):
            call(1, add_one, by_value(tensor))
            assert total(tensor) == 0
        call(1, shared_by_value).add_(1)
        assert via_sync(1, kept_total) == 0
        tensor = memmap_rpc.zeros(3)
        assert call(1, write_to_second, tensor, by_value(tensor)) == (True, False)
        assert not is_shared(call(1, identity, by_value({"a": [tensor]}))["a"][0])
    assert rpc.remote(0, shared_by_value).local_value().tolist() == [0, 0, 0]


class Tagged(torch.Tensor):
    pass


@world(noisy=True)  # Torch deprecates quantized tensors, from C++.
def test_parameters_subclasses_and_other_layouts_are_copies():
    warnings.simplefilter("ignore", UserWarning)  # Torch calls some of these layouts prototypes.
    via_sync(1, warnings.simplefilter, "ignore", UserWarning)
    tagged = large(1).as_subclass(Tagged)
    tagged.tag = "kept"
    for call in CALLS:
        for tensor in (torch.nn.Parameter(large(1)), large(1).requires_grad_(), tagged):
            call(1, add_one_unseen, tensor)
            back = call(1, identity, tensor)
            assert type(back) is type(tensor) and back.requires_grad == tensor.requires_grad
            assert torch.equal(back, large(1)) and not is_shared(tensor) and not is_shared(back)
        assert back.tag == "kept"
        for tensor in (
            torch.eye(3).to_sparse(),
            torch.eye(3).to_sparse_csr(),
            torch.quantize_per_tensor(torch.eye(3), 0.5, 0, torch.qint8),
        ):
            back = call(1, identity, tensor)
            assert (back.layout, back.dtype) == (tensor.layout, tensor.dtype)
            dense = back.dequantize() if back.is_quantized else back.to_dense()
            assert torch.equal(dense, torch.eye(3))
        for layout in (torch.strided, torch.jagged):
            nested = torch.nested.nested_tensor([large(1), torch.ones(2)], layout=layout)
            assert [len(row) for row in call(1, identity, nested).unbind()] == [MIB // 4, 2]
    assert memmap_rpc.stats().bytes_copied >= 3 * MIB


def meta_tensor():
    return torch.empty(3, device="meta")


@world(noisy=True, routes=TORCHS)
def test_other_devices_keep_stock_errors():
    with pytest.raises(RuntimeError, match="only supports CPU tensors"):
        via_sync(1, identity, meta_tensor())
    with pytest.raises(RuntimeError, match="(?i)device"):
        via_sync(1, meta_tensor)


@world()
def test_shared_parameter_stays_a_parameter():
    parameter = share(torch.nn.Parameter(torch.zeros(3)))
    for count, call in enumerate(CALLS, 1):
        call(1, add_one_unseen, parameter)
        back = call(1, identity, parameter)
        assert type(back) is torch.nn.Parameter and back.requires_grad and is_shared(back)
        assert parameter.tolist() == [count] * 3


@world()
def test_parameter_stays_a_copy_after_its_state_dict_was_lent():
    layer = torch.nn.Linear(512, 512)
    for _ in range(3):
        via_sync(1, len, layer.state_dict())
    before = layer.weight.clone()
    via_sync(1, add_one_unseen, layer.weight)
    assert torch.equal(layer.weight, before)


@world(mode="copy")
def test_copy_mode_sends_snapshots_but_still_shares_on_request():
    for call in CALLS:
        plain, shared = large(), share(large())
        call(1, add_one, plain)
        call(1, add_one, shared)
        assert (plain[0], shared[0]) == (0, 1)
        assert call(1, describe, plain) == (False, False)


@world(threshold=0)
def test_threshold_zero_gives_one_rule_at_every_size():
    scalar, nothing = torch.tensor(1.0), torch.zeros(0, 3)
    via_sync(1, add_one, scalar)
    via_sync(1, add_one, nothing)
    assert scalar == 2 and via_sync(1, identity, nothing).shape == (0, 3)


@world(threshold=None)
def test_no_threshold_shares_only_on_request():
    plain, shared = large(), memmap_rpc.zeros(1)
    via_sync(1, add_one, plain)
    via_sync(1, add_one, shared)
    assert (plain[0], shared[0]) == (0, 1)


def writer(name):
    def write(x):
        with torch.no_grad():
            x += 1

    write.__qualname__ = name
    return write


small_writer, parameter_writer = writer("small_writer"), writer("parameter_writer")


def record_warnings():
    warnings.simplefilter("always")
    warnings.showwarning = lambda text, kind, *_: kept.setdefault("said", []).append((kind, text))


def said():
    return [str(text) for kind, text in kept.pop("said", []) if kind is SharingWarning]


@world()
def test_write_to_a_copy_warns_once_per_function_and_says_why():
    via_sync(1, record_warnings)
    for func, tensor, why in (
        (small_writer, torch.zeros(3), "smaller than the threshold"),
        (parameter_writer, torch.nn.Parameter(large()), "Parameter"),
    ):
        via_sync(1, total, tensor.detach()[:1])
        for call in CALLS:
            call(1, func, tensor)
        [text] = via_sync(1, said)
        assert func.__qualname__ in text and why in text and "share(" in text
        assert not tensor.any()


def scale(x, y):
    return x * y


def scale_by_kept(x):
    return x * kept["x"]


def keep_weight():
    kept["x"] = large(3).requires_grad_()


def kept_gradient(context):
    return float(rpc.autograd.get_gradients(context)[kept["x"]].mean())


@world()
def test_gradients_cross_inside_an_autograd_context():
    via_sync(1, keep_weight)
    for call in CALLS:
        for x in (large(2).requires_grad_(), share(large(2)).requires_grad_()):
            with rpc.autograd.context() as context:
                rpc.autograd.backward(context, [call(1, scale, x, large(5)).sum()])
                assert torch.equal(rpc.autograd.get_gradients(context)[x], large(5))
        with rpc.autograd.context() as context:  # No argument needs grad, but the result does.
            rpc.autograd.backward(context, [call(1, scale_by_kept, large(7)).sum()])
            assert via_sync(1, kept_gradient, context) == 7


@moving
@world(mode="reference")
def test_reference_mode_shares_a_large_argument_for_good_or_raises():
    for call in CALLS:
        tensor = large()
        call(1, keep, tensor)
        tensor += 1
        assert via_sync(1, kept_total) == tensor.numel() and is_shared(tensor)
        assert call(1, identity, tensor).data_ptr() == tensor.data_ptr()
        with pytest.raises(SharingError, match="by reference: its memory belongs to NumPy"):
            call(1, total, torch.from_numpy(np.zeros(MIB)))


def normalize(x):
    x -= x.mean()
    x.resize_(2 * x.numel()).fill_(3)
    return type(x)


def as_run_does():
    memmap_rpc._launch.hook_as_run_says()


@fragile_world(setups=dict.fromkeys((0, 1), as_run_does))
def test_without_enable_only_what_was_shared_by_name_is_the_same_memory(tmp_path):
    for call in CALLS:
        for tensor in (large(1), torch.ones(3), large(1).share_memory_()):
            assert call(1, normalize, tensor) is torch.Tensor and (tensor == 1).all()
        assert call(1, large, 2).resize_(MIB)[0] == 2
        call(1, total, tensor := large())
        assert tensor.resize_(MIB).numel() == MIB
        *by_name, by_torch = shared_tensors(tmp_path)
        for tensor in (*by_name, share(by_torch)):
            call(1, add_one, tensor)
            assert (tensor == 1).all()
        for tensor in (memmap_rpc.zeros(6), MemoryMappedTensor.zeros(6)):
            call(1, add_one, tensor.view(-1))
            assert (tensor == 1).all()


def add_one_through_numpy(tensor):
    via_sync(0, add_one, torch.from_numpy(tensor.numpy()[1:3]))


@world()
def test_tensor_made_from_an_array_over_shared_memory_is_shared(tmp_path):
    in_file = memmap_rpc.zeros(4, path=tmp_path / "file")
    for whole in (memmap_rpc.zeros(4), in_file):
        via_sync(1, total, whole)
        for call in CALLS:
            call(1, add_one, torch.from_numpy(whole.numpy()[1:3]))
        via_sync(1, add_one_through_numpy, whole)
        assert whole[:4].tolist() == [0, len(CALLS) + 1, len(CALLS) + 1, 0]
    via_sync(1, keep, torch.from_numpy(memmap_rpc.zeros(4).add_(2).numpy()[2:]))
    assert all(memmap_rpc.zeros(4).sum() == 0 for _ in range(50)) and via_sync(1, kept_total) == 4
    snapshot = via_sync(1, large)
    assert not memmap_rpc.is_shared(torch.from_numpy(snapshot.numpy()[1:]))


@world()
def test_array_over_shared_memory_is_copied_with_a_warning():
    for tensor in (memmap_rpc.zeros(4), torch.zeros(4).share_memory_()):
        for kind in (np.ndarray, np.recarray, np.ma.MaskedArray):
            with pytest.warns(SharingWarning, match="NumPy array over shared memory"):
                via_sync(1, add_one, tensor.numpy()[1:].view(kind))
        via_sync(1, add_one, by_value(tensor.numpy()))
        assert not tensor.any()
    via_sync(1, add_one, torch.zeros(4).numpy())


def first_and_change(array):
    first = array.copy()
    array[...] = array.flat[0]
    return first, array.flags.f_contiguous


@world()
def test_large_array_is_copied_once_and_stays_a_copy():
    numbers = np.arange(MIB).reshape(512, -1)
    frozen, records = numbers.copy(), np.zeros(MIB // 4, [("a", ">i4"), ("b", "M8[s]")])
    frozen.flags.writeable, records["a"] = False, np.arange(MIB // 4)
    for array in (numbers, numbers.T, numbers[:, ::2], frozen, records, numbers.astype("U7")):
        before, copied = array.copy(), memmap_rpc.stats().bytes_copied
        arrived, is_fortran = via_sync(1, first_and_change, array)
        assert memmap_rpc.stats().bytes_copied - copied == array.nbytes
        assert np.array_equal(arrived, before) and np.array_equal(array, before)
        assert arrived.dtype == array.dtype and is_fortran == array.flags.f_contiguous
    first, second = via_sync(1, identity, (numbers, numbers))
    assert first is second
