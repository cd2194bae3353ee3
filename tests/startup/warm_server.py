"""The one fork server of a test run, which has imported all that `preloaded.py` does."""

import ast
import multiprocessing
import os
from multiprocessing import forkserver
from unittest import mock

from memmap_rpc._util import forking

VARIABLE = "FORK_SERVER_OF_THE_TESTS"


def start(folder):
    """`folder` has `preloaded.py`. The server ends with this process."""
    forkserver.set_forkserver_preload(["preloaded"])
    with mock.patch.dict(os.environ, PYTHONPATH=f"{folder}:{os.environ.get('PYTHONPATH', '')}"):
        forkserver.ensure_running()
    fields = vars(forkserver._forkserver).items()
    os.environ[VARIABLE] = repr({k: v for k, v in fields if k.endswith(("address", "authkey"))})


def fork_from_the_warm_server():
    """All processes that this one starts come from that server."""
    fields = ast.literal_eval(os.environ[VARIABLE])
    alive = forkserver._forkserver._forkserver_alive_fd or os.open(os.devnull, os.O_WRONLY)
    for server in (forking._server, forkserver._forkserver):
        vars(server).update(fields, _forkserver_alive_fd=alive, ensure_running=lambda: None)
    multiprocessing.context._concrete_contexts["spawn"] = multiprocessing.get_context("forkserver")
