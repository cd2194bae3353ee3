"""The processes of the RPC cases. They start anew for each transport.

They also form a group of memmap_rpc's own, over which rank 0 gives its orders.
"""

from __future__ import annotations

import ctypes
import dataclasses
import datetime
import shutil
import socket
import sys
import tempfile
import threading
import time
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

import memmap_rpc
from memmap_rpc import _memory as memory
from memmap_rpc import rpc
from memmap_rpc._bench import cases, progress, timing
from memmap_rpc._bench.cases import ALONE, DIRECT, HANDLES, NAMED, OWN, STOCK, Scene, Work
from memmap_rpc._bench.plan import Plan, Row
from memmap_rpc._launch import Report, has_torch_rpc, launch, rendezvous_file
from memmap_rpc._rpc import lifetime
from memmap_rpc.errors import MemmapRpcError

# Stock RPC's default transports spin on a core, so they cannot run beside the others. The second
# group starts under `enable`, which chooses uv. The third does without torch's RPC.
_GROUPS = {
    "default": (STOCK, NAMED, HANDLES),
    "uv": (STOCK, NAMED, HANDLES, DIRECT),
    "": (OWN, ALONE),
}
_FILES_LINGER_SECONDS = 2.2  # A connection keeps a file mapped for two sweeps.
_WEIGHED_FROM = 16 << 20  # Below this, a process's own noise hides what a tensor takes.
_MEETING_SECONDS = 300

_group_done = threading.Semaphore(0)


def run(plan: Plan, rank: int | None, port: int) -> list[Row]:
    """Start every rank or, if the others are started by hand, just `rank`. Rank 0 has results."""
    names = [f"worker{r}" for r in (range(plan.world_size) if rank is None else [rank])]
    if rank is not None:
        print(f"Rank {rank} of {plan.world_size} is waiting on port {port}.", file=sys.stderr)
    rows: list[Row] = []
    # New processes for each group: torch never frees an RRef of a process's second group.
    for number, label in enumerate(_GROUPS if has_torch_rpc() else [""]):
        with rendezvous_file() as meeting, _folder(plan) as folder:
            place = (meeting, None, 0) if rank is None else (None, rank, port + number % 2)
            rows += launch(_take_part, names, (plan, label, folder, *place), None)[0]
    return rows


def _folder(plan: Plan) -> tempfile.TemporaryDirectory[str]:
    """A place for named files: in memory, where they are fastest, if there is room."""
    needed = plan.world_size * max(work.size for work in cases.works(plan))
    try:
        if shutil.disk_usage("/dev/shm").free > needed:
            return tempfile.TemporaryDirectory(prefix="memmap_rpc_bench", dir="/dev/shm")
    except OSError:
        pass
    return tempfile.TemporaryDirectory(prefix="memmap_rpc_bench")


def _take_part(
    report: Report,
    rank: int,
    plan: Plan,
    label: str,
    folder: str,
    meeting: int | None,
    own_rank: int | None,
    port: int,
) -> None:
    torch.set_num_threads(1)
    contenders: tuple[str, ...] = _GROUPS[label]
    if label == "uv":
        memmap_rpc.enable()
    elif label and plan.seconds <= Plan.seconds:  # A quick look favours only stock.
        contenders = (STOCK,)
    if own_rank is None:
        store: dist.Store
        url, store = (
            f"file:///proc/self/fd/{meeting}",
            dist.FileStore(f"/proc/self/fd/{meeting}", -1),
        )
    else:
        rank, url, store = (
            own_rank,
            f"tcp://127.0.0.1:{port}",
            _meet(own_rank, plan.world_size, port),
        )
    info, options = rpc.WorkerInfo(f"worker{rank}", rank), rpc.TensorPipeRpcBackendOptions()
    if label:
        from memmap_rpc._torch_rpc import lifetime as torchs

        torchs.join_locally(info.name, rank, plan.world_size, url, None)
    lifetime.join(store, "127.0.0.1", info, plan.world_size, options, _MEETING_SECONDS)
    rows: list[Row] = []
    if rank == 0:
        todo = [(w, c) for w in cases.works(plan) for c in w.contenders if c in contenders]
        for work, contender in progress.shown(
            todo, lambda each: f"{label and 'TensorPipe '}{label or OWN}: {each[0].case}"
        ):
            rows.append(_measure(work, Scene(plan, contender, folder), label))
            if (work.case, contender, label) == ("train", STOCK, "uv"):  # What `enable` trains on.
                rows.append(dataclasses.replace(rows[-1], contender="stock on uv", detail=""))
        _group_done.release(plan.world_size - 1)
    else:  # Unlike shutdown, this call ends if rank 0 dies.
        rpc.rpc_sync(0, _await_group, timeout=0)
    if label:
        torchs.leave()
    rpc.shutdown()  # Last, since rank 0 may host the store that torch's shutdown reads.
    report(rows)


def _meet(rank: int, world_size: int, port: int) -> dist.Store:
    """The store that `init_rpc` will find at `port`. Its own would listen on every interface."""
    try:
        return dist.TCPStore(
            "127.0.0.1",
            port,
            world_size,
            is_master=rank == 0,
            timeout=datetime.timedelta(seconds=_MEETING_SECONDS),
            multi_tenant=True,
            master_listen_fd=None if rank else socket.create_server(("127.0.0.1", port)).detach(),
        )
    except (OSError, dist.DistError) as error:
        raise MemmapRpcError(f"The ranks could not meet on port {port}: {error}") from None


def _await_group() -> None:
    _group_done.acquire()


def _measure(work: Work, scene: Scene, transports: str) -> Row:
    weighed = work.size >= _WEIGHED_FROM and work.case != "summary"
    _everywhere(scene, _switch, scene.contender)
    before = sum(_everywhere(scene, _weigh, True)) if weighed else 0
    step = work.build(scene)
    try:
        times = timing.measure(step, scene.plan.seconds, warm_up=len(scene.callees))
    except timing.WrongResultError as error:
        raise timing.WrongResultError(
            f"{scene.contender} got {work.case} ({work.name}, {work.size} bytes) wrong. {error}"
        ) from None
    weight = max(0, sum(_everywhere(scene, _weigh, False)) - before) if weighed else None
    del step
    _everywhere(scene, _clear, scene.folder)
    if weighed and work.case == "inplace" and scene.contender not in (STOCK, NAMED):
        time.sleep(_FILES_LINGER_SECONDS)  # Or the next row would start with this one's tensor.
    detail = "" if scene.contender in (DIRECT, OWN, ALONE) else transports
    return Row(work.case, work.name, work.size, scene.contender, *times, weight, detail)


def _everywhere(scene: Scene, func: Any, argument: Any) -> list[Any]:
    # This worker last, so that it is never enabled while the others have yet to be.
    return [*(rpc.rpc_sync(rank, func, (argument,)) for rank in scene.callees), func(argument)]


def _switch(contender: str) -> None:
    if contender in (STOCK, NAMED):
        memmap_rpc.disable()
    else:
        memmap_rpc.enable(direct=contender != HANDLES)


def _weigh(from_scratch: bool) -> int:
    """This process's PSS. From scratch, what earlier work left in the pool is freed first."""
    if from_scratch:
        memory.settle()
    getattr(ctypes.CDLL(None), "malloc_trim", int)(0)
    return int(psutil.Process().memory_full_info().pss)


def _clear(folder: str) -> None:
    cases.kept.clear()
    for path in Path(folder).glob("*"):
        path.unlink()
