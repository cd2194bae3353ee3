"""Under `enable`, a CUDA result arrives finished, though it was sent with its kernels queued."""

import pytest
import torch
from harness import CALLS, TORCHS, fragile_world, rpc, via_sync

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

on_one_gpu = fragile_world(
    routes=TORCHS, device_maps={"worker0": {0: 0}, "worker1": {0: 0}}, devices=["cuda:0"]
)


def slow_result(value):
    result = torch.zeros(1 << 20, device="cuda")
    torch.cuda._sleep(200_000_000)  # Cycles, during which the stream runs nothing else.
    return result.fill_(value)


def slow_rref(value):
    return rpc.RRef(slow_result(value))


def via_then(to, func, *args):
    return rpc.rpc_async(to, func, args).then(lambda done: done.wait().clone()).wait()


def via_rref_of_value(to, _, value):
    return via_sync(to, slow_rref, value).to_here()


@on_one_gpu
def test_result_that_is_still_being_computed_arrives_finished():
    for value, call in enumerate((*CALLS, via_then, via_rref_of_value), 1):
        assert call(1, slow_result, value).unique().tolist() == [value], call.__name__


@on_one_gpu
def test_result_is_finished_on_a_stream_other_than_the_one_that_received_it():
    for value, call in enumerate(CALLS, 1):
        with torch.cuda.stream(torch.cuda.Stream()):
            assert call(1, slow_result, value).unique().tolist() == [value], call.__name__
