"""A received tensor works wherever a plain one does."""

import copy
import io
import pickle
import warnings

import numpy as np
import pytest
import torch
from harness import (
    CALLS,
    CONTEXT,
    DEADLINE,
    MIB,
    ON_THE_RUNTIME,
    add_one,
    identity,
    processes,
    succeed,
    via_sync,
    world,
)
from startup.warm_server import fork_from_the_warm_server
from tensordict import MemoryMappedTensor, TensorDict

import memmap_rpc
from memmap_rpc import by_value, is_shared, share

ROWS = MIB // 16


def values():
    return torch.arange(ROWS * 4.0).view(ROWS, 4)


def received():
    """Lent, shared, a nameless MemoryMappedTensor, and a snapshot."""
    for sent in (values(), share(values()), MemoryMappedTensor.from_tensor(values())):
        yield via_sync(1, identity, sent)
    yield via_sync(1, identity, by_value(values()))


def saved_and_loaded(x):
    file = io.BytesIO()
    torch.save(x, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


@world(routes=ON_THE_RUNTIME)
def test_printing_numpy_and_arithmetic():
    for tensor in received():
        assert "[0.0000e+00, 1.0000e+00" in repr(tensor) and f"{tensor[0, 1]:.1f}" == "1.0"
        assert np.array_equal(np.asarray(tensor), values().numpy())
        assert type(tensor + 1) is torch.Tensor and not is_shared(tensor[[0, 1]])
        assert [row.tolist() for row in tensor[:2]] == values()[:2].tolist()
        assert torch.equal(TensorDict(a=tensor, batch_size=[ROWS])[3]["a"], values()[3])


@world(routes=ON_THE_RUNTIME)
def test_saving_pickling_and_copying_yield_private_data():
    for tensor in received():
        for x in (tensor, tensor[5:], tensor.view(-1), tensor.chunk(2)[1]):
            for duplicate in (
                saved_and_loaded(x),
                pickle.loads(pickle.dumps(x)),
                copy.deepcopy(x),
                x.clone(),
            ):
                assert type(duplicate) is torch.Tensor and not is_shared(duplicate)
                assert torch.equal(duplicate, x)
                duplicate.zero_()
        assert torch.equal(tensor, values())
        assert torch.equal(copy.copy(tensor), tensor)
        newer_dtype = tensor.view(torch.uint16)  # Torch saves these in another way.
        assert torch.equal(saved_and_loaded(newer_dtype), newer_dtype)


@world(routes=ON_THE_RUNTIME)
def test_deepcopy_of_many_views_keeps_each_ones_values():
    for tensor in received():
        rows = copy.deepcopy([tensor[i] for i in range(50)])
        assert torch.equal(torch.stack(rows), values()[:50])


@world(routes=ON_THE_RUNTIME)
def test_parameters_and_state_dicts():
    for tensor in received():
        layer = torch.nn.Linear(4, ROWS, bias=False)
        layer.load_state_dict({"weight": tensor})
        assert torch.equal(layer.weight, values())
        layer.load_state_dict({"weight": tensor}, assign=True)
        layer.weight = torch.nn.Parameter(tensor)
        assert type(layer.weight) is torch.nn.Parameter
        layer(torch.ones(4)).sum().backward()
        torch.optim.SGD(layer.parameters(), lr=1).step()
        assert torch.equal(tensor, values() - 1)
        assert torch.equal(saved_and_loaded(layer.state_dict())["weight"], tensor)
        assert torch.equal(copy.deepcopy(layer).weight, tensor)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@world(routes=ON_THE_RUNTIME)
def test_data_loader_workers(method):
    warnings.simplefilter("ignore", DeprecationWarning)  # Newer Pythons warn of fork with threads.
    fork_from_the_warm_server()
    dataset = torch.utils.data.TensorDataset(*(tensor[:6] for tensor in received()))
    for batch_size in (3, None):
        loader = torch.utils.data.DataLoader(
            dataset, batch_size, num_workers=1, multiprocessing_context=method, timeout=DEADLINE
        )
        for batches in zip(*loader, strict=True):
            assert torch.equal(torch.vstack(batches), values()[:6])


@world(routes=ON_THE_RUNTIME)
def test_torch_compile():
    warnings.simplefilter("ignore")  # Importing the compiler sets off deprecations within torch.

    @torch.compile(backend="aot_eager", fullgraph=True)
    def step(x):
        x[1].add_(1)
        return x[1] * 2 + x.chunk(2)[0][0]

    for tensor in received():
        assert step(tensor).tolist() == [10, 13, 16, 19]
        assert tensor[1].tolist() == [5, 6, 7, 8]


def add_to_all(tensors, queue):
    for tensor in (*tensors, *queue.get(timeout=DEADLINE)):
        tensor += 1


@world(routes=ON_THE_RUNTIME)
def test_multiprocessing_shares_without_moving_the_memory():
    fork_from_the_warm_server()
    tensors, queue = list(received()), CONTEXT.Queue()
    addresses = [memmap_rpc.is_shared(tensor) and tensor.data_ptr() for tensor in tensors]
    with processes() as start:
        child = start(add_to_all, tensors, queue)
        queue.put([tensor.view(-1) for tensor in tensors])
        succeed(child)
    for tensor, address in zip(tensors, addresses, strict=True):
        assert tensor.share_memory_().data_ptr() == address or not address  # Plain ones move.
        via_sync(1, add_one, tensor)
        assert torch.equal(tensor, values() + 3)


@world(routes=ON_THE_RUNTIME)
def test_indexing_keeps_the_type_and_the_file_name(tmp_path):
    tensor = via_sync(1, identity, memmap_rpc.zeros(4, 2, path=tmp_path / "data"))
    for view in (tensor[1], *tensor.chunk(2), *tensor.split(3), *tensor.unbind(1), tensor.detach()):
        assert type(view) is type(tensor) and view.filename == str(tmp_path / "data")


@world()
def test_result_is_on_the_cpu_whatever_the_default_device():
    tensor = torch.ones(2)
    with torch.device("meta"):
        result = via_sync(1, identity, tensor)
    assert result.is_cpu


@world()
def test_result_is_an_ordinary_tensor_in_inference_mode():
    for tensor in (torch.ones(2), share(torch.ones(2)), by_value(values())):
        for call in CALLS:
            with torch.inference_mode():
                result = call(1, identity, tensor)
            assert not result.is_inference()
