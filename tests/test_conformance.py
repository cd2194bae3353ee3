"""A slice of PyTorch's own RPC tests. `make conformance` runs them all."""

from pathlib import Path

from harness import forked, python

SLICE = [
    "RpcTest.test_py_tensors_in_container",
    "RpcTest.test_nested_rref",
    "RpcTest.test_remote_throw",
    "RpcTest.test_rref_proxy_class",
    "RpcTest.test_async_function_chained",
    "RpcTest.test_callback_chain",
    "DistAutogradTest.test_backward_rref",
    "DistOptimizerTest.test_dist_optim_exception",
]
SETTINGS = ["default", "all-copies", "replaced"]


def test_slice_passes_under_both_sharing_modes_and_on_our_own_rpc():
    script, pattern = Path(__file__).with_name("conformance.py"), f"^({'|'.join(SLICE)})$"
    lines = forked(script, "-k", pattern, "--jobs", 2, "--settings", *SETTINGS).stdout.splitlines()
    counts = [line.partition(" in ")[0] for line in lines]
    assert counts == [
        f"{s}: {len(SLICE)} passed, 0 failed, 0 skipped" for s in ("stock", *SETTINGS)
    ]


def test_libraries_import_on_our_own_rpc_and_a_name_that_it_lacks_says_so(tmp_path):
    (tmp_path / "program.py").write_text(LIBRARIES)
    assert python("-m", "memmap_rpc", "run", "--replace-rpc", tmp_path / "program.py") == "ok\n"


LIBRARIES = """
import pytest, torch, torchopt.distributed
from torch.distributed import rpc

import memmap_rpc

assert torch._C._distributed_rpc.PyRRef is memmap_rpc.rpc.RRef and rpc.AllGatherStates()
if hasattr(torch.jit, "script"):  # Without it, PyTorch Geometric cannot be imported at all.
    import torch_geometric.distributed
    assert not torch_geometric.distributed.rpc.rpc_is_initialized()
with pytest.raises(AttributeError, match="memmap_rpc.rpc has replaced .* lacks its _wait_all"):
    rpc.api._wait_all
with pytest.raises(ImportError, match="lacks its _invoke_rpc"):
    from torch.distributed.rpc.api import _invoke_rpc
print("ok")
"""
