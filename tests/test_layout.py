"""What the package exports, and what importing it and its layers may do."""

import ast
import graphlib
import inspect
import re
from pathlib import Path

from harness import python

import memmap_rpc
from memmap_rpc import collectives, errors, parallel, replay, rpc

PACKAGE = Path(memmap_rpc.__file__).parent

PUBLIC = {
    memmap_rpc: """ReplayBuffer Weights batched by_value disable empty enable errors init is_shared
        share spawn stats workers zeros""",
    rpc: """BackendType DistributedOptimizer PyRRef RRef RemoteModule RpcBackendOptions
        TensorPipeRpcBackendOptions WorkerInfo autograd functions get_rpc_timeout get_worker_info
        init_rpc is_available remote rpc_async rpc_sync shutdown wait_for_worker""",
    rpc.autograd: "backward context get_gradients is_available",
    rpc.functions: "async_execution",
    errors: """BrokenError ClosedError FormatError MemmapRpcError MismatchError OutOfMemoryError
        PeerError SharingError SharingWarning Stopped UnsupportedError""",
    replay: "Default NStep ReplayBuffer Sample Stack Stats Text Weights Writer",
    replay.ReplayBuffer: """add as_torchrl attach batches close extend extra load sample save stats
        stop update_priority writer""",
    replay.Writer: "add",
    replay.Weights: "attach close publish pull version",
    parallel: """TensorDimensionPartitioner auto_init_rpc autograd barrier batch_partitioner
        broadcast dim_partitioner exclusive_batch_partitioner get_local_rank get_local_world_size
        get_rank get_worker_id get_world_info get_world_rank get_world_size is_available
        mean_reducer not_on_rank on_rank parallelize parallelize_async parallelize_sync
        rank_non_zero_only rank_zero_only remote_async_call remote_sync_call sum_reducer""",
    parallel.autograd: "DistAutogradContext backward context get_gradients grad is_available",
    collectives: "BrokenWorldException WorldManager",
    collectives.WorldManager: "cleanup initialize_world remove_world",
    type(collectives.WorldManager().communicator): """all_gather all_reduce all_to_all barrier
        broadcast gather is_broken recv reduce reduce_scatter scatter send""",
}


def test_public_names_are_these_and_the_manual_has_each():
    manual = "".join(page.read_text() for page in (PACKAGE.parent / "docs").glob("*.md"))
    for owner, names in PUBLIC.items():
        found = getattr(owner, "__all__", [name for name in dir(owner) if name[0] != "_"])
        assert found == names.split()
        assert not [name for name in found if name not in manual]
    assert all(inspect.getdoc(getattr(memmap_rpc, name)) for name in memmap_rpc.__all__)


def test_layers_that_must_outlive_torchs_rpc_never_import_it():
    # import-linter sees a foreign package only as a whole, so it cannot check this rule.
    for layer in ("_memory", "_codec", "_net", "_runtime", "replay", "collectives"):
        code = [ast.unparse(ast.parse(path.read_text())) for path in (PACKAGE / layer).glob("*.py")]
        code += [path.read_text() for path in (PACKAGE / layer).glob("*.pyx")]
        forbidden = ["distributed.rpc", "dist.rpc", "import rpc", "from torch import distributed"]
        forbidden += [] if layer == "collectives" else ["torch.distributed"]
        assert len(code) > 5 and not [word for word in forbidden if word in "".join(code)], layer


def test_only_the_adapter_imports_torchs_rpc():
    pattern = r"(?m)^\s*(from|import) torch\.distributed(\.| import .*)(rpc|autograd|optim)"
    users = {p.parent.name for p in PACKAGE.rglob("*.py") if re.search(pattern, p.read_text())}
    assert users == {"_torch_rpc"}


def test_torchs_private_names_are_looked_up_only_where_they_are_checked():
    pattern = r"\b(torch|dist)(\.\w+)*\._[A-Za-z]|from torch[\w.]* import _"
    sources = [*PACKAGE.rglob("*.py"), *PACKAGE.rglob("*.pyx")]
    assert {p.name for p in sources if re.search(pattern, p.read_text())} == {"private.py"}


def test_lost_private_name_fails_only_what_needs_it():
    program = """
import pytest, tensordict, torch
del torch._C._autograd._get_current_graph_task_keep_graph, torch.jit._state._python_cu
import memmap_rpc
from memmap_rpc import parallel, rpc
from memmap_rpc._util import private
assert memmap_rpc.is_shared(memmap_rpc.zeros(1))
for use in (private.keeps_graph, private.names.check):
    with pytest.raises(memmap_rpc.errors.UnsupportedError, match="keep_graph is gone"):
        use()
print("ok")
"""
    assert python("-c", program) == "ok\n"


def test_compiled_modules_follow_the_layers_and_have_stubs():
    contract = (PACKAGE.parent / "pyproject.toml").read_text().split("layers = [")[1].split("]")[0]
    layers = [line.split(" | ") for line in re.findall(r'"(.*)"', contract)]
    sources = sorted(PACKAGE.glob("*/*.pyx")) + sorted(PACKAGE.glob("*/*.pxd"))
    assert len(sources) > 20
    for source in sources:
        assert source.suffix == ".pxd" or source.with_suffix(".pyi").exists()
        own = next(depth for depth, names in enumerate(layers) if source.parent.name in names)
        allowed = {source.parent.name}.union(*layers[own + 1 :])
        used = re.findall(r"from memmap_rpc(?:\.| import )(\w+)", source.read_text())
        assert set(used) <= allowed, source.name


def test_no_modules_import_each_other_in_a_circle():
    """Imports for type checking count too, and so do those of compiled modules."""
    modules = {
        ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): path.read_text()
        for pattern in ("*/*.py", "*/*/*.py", "*/*.pyx")
        for path in PACKAGE.glob(pattern)
        if path.stem != "__init__"
    }
    graph = {name: set() for name in modules}
    for name, code in modules.items():
        for source, names in re.findall(r"from (memmap_rpc\S*) c?import (\([^)]*|.*)", code):
            graph[name] |= {source, *(f"{source}.{each}" for each in re.findall(r"\w+", names))}
    assert "memmap_rpc._runtime.peer" in graph["memmap_rpc._runtime.runtime"]
    graphlib.TopologicalSorter(graph).prepare()


def test_importing_starts_no_thread_and_patches_nothing():
    program = """
import sys, threading
import memmap_rpc
assert "torch" not in sys.modules

import tensordict, torch
from torch.distributed import rpc
owners = [torch, torch._C, torch.Tensor, torch.UntypedStorage, torch.distributed, rpc, rpc.api]
owners += [rpc.PyRRef, rpc.internal._internal_rpc_pickler, tensordict.MemoryMappedTensor]
before = [dict(vars(owner)) for owner in owners]
from memmap_rpc import *
from memmap_rpc import collectives, parallel, rpc as own
print(threading.active_count(), [
    name for owner, old in zip(owners, before) for name in old if vars(owner)[name] is not old[name]
])
"""
    assert python("-c", program) == "1 []\n"
