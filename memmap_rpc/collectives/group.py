"""A group of ranks: how it is put together, and its end."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from multiprocessing import util
from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from memmap_rpc.collectives import joining
from memmap_rpc.collectives.mesh import Mesh
from memmap_rpc.collectives.pairs import Pairs
from memmap_rpc.collectives.planner import Planner
from memmap_rpc.collectives.procedures import Tiers
from memmap_rpc.collectives.sequencer import Sequencer
from memmap_rpc.collectives.staging import FarStagingBuffer, NearStagingBuffer

# How long a rank that leaves waits for a peer to confirm that it has all that was sent.
_GOODBYE_SECONDS = 5.0
_BROKEN_GOODBYE_SECONDS = 0.1


class Group:
    """`plan` makes operations, which `sequencer` runs. Once it is closed, `plan` raises."""

    def __init__(
        self,
        store: dist.Store,
        rank: int,
        labels: Sequence[int],
        timeout: float,
        make_gloo: joining.GlooMaker,
        *,
        share_memory: bool = True,
        give_up: threading.Event | None = None,
    ) -> None:
        connections, hosts = joining.connect(
            store, rank, labels, timeout, make_gloo, share_memory, give_up or threading.Event()
        )
        self.mesh = mesh = Mesh(rank, connections, labels, timeout)
        self.pairs, self.sequencer = Pairs(mesh), Sequencer(mesh)
        # Unlike atexit, this also runs as a child of multiprocessing ends.
        self.close = util.Finalize(None, self._close, exitpriority=0)
        mesh.start()
        try:
            kind = FarStagingBuffer if len(hosts) > 1 else NearStagingBuffer
            staging, tiers = kind(mesh, range(mesh.size), "all"), None
            if 1 < len(hosts) < mesh.size:
                [near] = [ranks for ranks in hosts if rank in ranks]
                leaders = [ranks[0] for ranks in hosts]
                among = FarStagingBuffer(mesh, leaders, "leaders") if rank in leaders else None
                tiers = Tiers(NearStagingBuffer(mesh, near, "host"), among)
            self.plan = Planner(staging, tiers)
            self.sequencer.run(self.plan.barrier())  # After this, nobody needs the store.
        except BaseException as error:
            mesh.fail_by(error)
            self.close()
            raise

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            if name == "plan":
                self.mesh.check()
            raise AttributeError(name)

    def _close(self) -> None:
        mesh = self.mesh
        mesh.is_closed = True
        if self.sequencer.is_busy:
            mesh.fail(f"{mesh.name(mesh.rank)} closed it during a collective")
        mesh.close(_GOODBYE_SECONDS if mesh.failure is None else _BROKEN_GOODBYE_SECONDS)
        self.sequencer.close(_GOODBYE_SECONDS)
        vars(self).pop("plan", None)
