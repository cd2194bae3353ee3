import importlib.metadata
import multiprocessing
import os
import zlib

import pytest
from hypothesis import settings
from packaging.version import Version
from startup import warm_server

pytest.register_assert_rewrite("harness")

os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # Its idle threads would spin on the other tests' cores.
os.environ["OPENBLAS_NUM_THREADS"] = "1"  # So would NumPy's.
# Malloc asks for huge pages, which some distributions give to every program. That saves most of
# the page faults of large tensors and of importing torch. `make allocators` tests small pages.
os.environ.setdefault("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1")

# What the oldest and the newest torch make every worker say once. All else on stderr is a failure.
EXPECTED = ("torch.distributed.rpc is deprecated", "Guards may run slower on Python 3.13.0")
if Version(importlib.metadata.version("torch")).release < (2, 13):
    # It says this even of a tensor whose checks are explicit.
    EXPECTED += ("Sparse invariant checks are implicitly disabled",)
os.environ["PYTHONWARNINGS"] = ",".join(f"ignore:{start}" for start in EXPECTED)


def pytest_configure(config):
    for start in EXPECTED:
        config.addinivalue_line("filterwarnings", f"ignore:{start}")
    if not hasattr(config, "workerinput"):
        warm_server.start(os.path.dirname(__file__))


def pytest_collect_file():
    """The process that only hands out the tests never gets here, and needs no torch."""
    import memmap_rpc._util.preload  # noqa: F401


def pytest_collection_modifyitems(config, items):
    """In parallel, tests that mostly wait are mixed among those that compute."""
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: zlib.crc32(item.nodeid.encode()))


settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def fork_server():
    import torch
    from harness import Surroundings

    torch.set_num_threads(1)  # OpenMP hangs in a child that is forked after its threads have run.
    multiprocessing.current_process()._config["surroundings"] = Surroundings()
    warm_server.fork_from_the_warm_server()


@pytest.fixture(scope="session", autouse=True)
def key_of_the_tests(tmp_path_factory):
    """Workers that span hosts must not make a key in the home of whoever runs the tests."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))
