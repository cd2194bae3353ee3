import multiprocessing
import os
from multiprocessing import forkserver

import pytest
import torch
from hypothesis import settings

pytest.register_assert_rewrite("harness")

torch.set_num_threads(1)  # OpenMP hangs in a child that is forked after its threads have run.

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Its idle threads would spin on the other tests' cores.

# What the oldest and the newest torch make every worker say once. All else on stderr is a failure.
EXPECTED = ("torch.distributed.rpc is deprecated", "Guards may run slower on Python 3.13.0")
if torch.__version__ < "2.13":  # It says this even of a tensor whose checks are explicit.
    EXPECTED += ("Sparse invariant checks are implicitly disabled",)
os.environ["PYTHONWARNINGS"] = ",".join(f"ignore:{start}" for start in EXPECTED)


def pytest_configure(config):
    for start in EXPECTED:
        config.addinivalue_line("filterwarnings", f"ignore:{start}")


# Every worker is forked from a server that has these loaded, so a world starts in half a second.
multiprocessing.set_forkserver_preload(
    [
        "memmap_rpc._util.preload",
        "memmap_rpc._launch",
        "memmap_rpc._torch_rpc.lifetime",
        "memmap_rpc.collectives",
        "memmap_rpc.parallel",
        "hypothesis.strategies",
        "pytest",
        "torch.distributed.optim",
    ]
)

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def fork_server(key_of_the_tests):
    """Started inside a test, it would keep that test's stderr, and hide later tracebacks."""
    from harness import fork_from_the_warm_server

    forkserver.ensure_running()
    fork_from_the_warm_server()


@pytest.fixture(scope="session", autouse=True)
def key_of_the_tests(tmp_path_factory):
    """Workers that span hosts must not make a key in the home of whoever runs the tests."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))
