"""WorldManager: independent worlds on one event loop."""

import asyncio
import datetime
import os
import random
import secrets
import threading
import time

import pytest
import torch
import torch.distributed as dist
from harness import DEADLINE, EXAMPLES, MIB, die, eventually, forked, free_port, processes, succeed

import memmap_rpc
from memmap_rpc.collectives import BrokenWorldException, WorldManager, communicator, engines
from memmap_rpc.errors import BrokenError, ClosedError, MismatchError, UnsupportedError

BACKENDS = ["memmap", "gloo"]
SUM = dist.ReduceOp.SUM


def run(scenario, *args):
    async def main():
        async with WorldManager() as manager:
            await asyncio.wait_for(scenario(manager, *args), DEADLINE)

    torch.set_num_threads(1)
    asyncio.run(main())


@pytest.fixture
def name():
    return f"world {secrets.token_hex(4)}"


async def use_everything(talk, rank, size, name):
    ranks, own = range(size), lambda: torch.tensor([rank + 1.0])
    numbers = [torch.tensor([other + 1.0]) for other in ranks]
    blanks = lambda: [torch.zeros(1) for _ in ranks]  # noqa: E731
    await talk.all_reduce(tensor := own(), dist.ReduceOp.MAX, name)
    assert tensor == size
    await talk.reduce(tensor := own(), 1, SUM, name)
    assert rank != 1 or tensor == sum(numbers)
    await talk.broadcast(tensor := own(), 1, name)
    assert tensor == 2
    await talk.all_gather(tensors := blanks(), own(), name)
    assert tensors == numbers
    await talk.gather(own(), tensors := blanks() if rank == 1 else None, 1, name)
    assert rank != 1 or tensors == numbers
    await talk.scatter(tensor := torch.zeros(1), None if rank else numbers, 0, name)
    assert tensor == own()
    await talk.reduce_scatter(tensor, numbers, SUM, name)
    assert tensor == size * own()
    await talk.barrier(name)
    large = torch.zeros(MIB)
    await asyncio.gather(
        talk.send(torch.full((MIB,), float(rank)), (rank + 1) % size, name),
        talk.recv(large, (rank - 1) % size, name),
    )
    assert (large == (rank - 1) % size).all()


async def in_two_worlds(manager, places, backend):
    async def take_part(name, rank, size):
        await manager.initialize_world(name, rank, size, backend)
        await use_everything(manager.communicator, rank, size, name)
        tensors = [torch.zeros(1) for _ in range(size)]
        await manager.communicator.all_to_all(tensors, [torch.tensor([rank + 0.0])] * size, name)
        assert torch.cat(tensors).tolist() == list(range(size))

    await asyncio.gather(*(take_part(*place) for place in places))


@pytest.mark.parametrize("backend", BACKENDS)
def test_process_uses_two_worlds_at_once_with_another_rank_in_each(name, backend, capfd):
    a, b = f"{name} a", f"{name} b"
    members = [[(a, 0, 3), (b, 1, 2)], [(b, 0, 2), (a, 1, 3)], [(a, 2, 3)]]
    with processes() as start:
        succeed(*(start(run, in_two_worlds, places, backend) for places in members))


async def leader(manager, name, backend, port):
    talk, other = manager.communicator, f"{name} other"
    await asyncio.gather(
        manager.initialize_world(name, 0, 2, backend, port=port),
        manager.initialize_world(other, 0, 2, backend),
    )
    waiting = asyncio.ensure_future(talk.recv(tensor := torch.zeros(1), 1, other))
    await talk.barrier(name)
    for call in (talk.recv(tensor, 1, name), talk.barrier(name)):
        with pytest.raises(BrokenWorldException, match=f"{name}.*rank 1 died") as caught:
            await call
    assert caught.value.world_name == name and talk.is_broken(name) and not talk.is_broken(other)
    await talk.barrier(other)
    await waiting
    await manager.initialize_world(name, 0, 2, backend, port=port)
    await talk.all_reduce(tensor, world_name=name)
    assert tensor == 8


async def doomed(manager, name, backend, port):
    await manager.initialize_world(name, 1, 2, backend, port=port)
    await manager.communicator.barrier(name)
    await asyncio.sleep(0.2)
    die()


async def bystander_then_replacement(manager, name, backend, port):
    await manager.initialize_world(f"{name} other", 1, 2, backend)
    await manager.communicator.barrier(f"{name} other")
    joining = asyncio.ensure_future(manager.initialize_world(name, 1, 2, backend, port=port))
    await asyncio.sleep(0.2)  # Long enough to find the old world's store, if that is still there.
    await manager.communicator.send(torch.tensor([7.0]), 0, f"{name} other")
    await joining
    await manager.communicator.all_reduce(torch.ones(1), world_name=name)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("by_port", [False, True])
def test_death_breaks_one_world_and_a_replacement_joins(name, backend, by_port):
    place = name, backend, free_port() if by_port else -1
    with processes() as start:
        start(run, doomed, *place)
        succeed(start(run, leader, *place), start(run, bystander_then_replacement, *place))


async def both_members(manager, name):
    """Joins a world of two from this one process, and returns the second member's manager."""
    second = WorldManager()
    await asyncio.gather(manager.initialize_world(name, 0, 2), second.initialize_world(name, 1, 2))
    return second


async def cancel_calls(manager, name):
    async with await both_members(manager, name) as second:
        ours, theirs = manager.communicator, second.communicator
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(ours.recv(early := torch.zeros(1), 1, name), 0.05)
        late = torch.zeros(1)
        await asyncio.gather(theirs.send(torch.ones(1), 0, name), ours.recv(late, 1, name))
        assert (early, late) == (0, 1) and not ours.is_broken(name)
        calls = ours.barrier(name), theirs.all_reduce(late, world_name=name)
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert [type(error) for error in errors] == [MismatchError] * 2
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(ours.all_reduce(early, world_name=name), 0.05)
        with pytest.raises(BrokenWorldException, match="rank 0 cancelled its all_reduce"):
            await theirs.all_reduce(late, world_name=name)
        assert (early, late) == (0, 1) and ours.is_broken(name)


def test_cancelling_withdraws_a_recv_and_breaks_the_world_of_a_collective(name):
    run(cancel_calls, name)


async def loop_of_collectives(manager, name, rank):
    """Some end at once, and some go on in the background, after any number of steps."""
    await manager.initialize_world(name, rank, 2)
    rng, ticks = random.Random(rank), []

    async def tick():
        while True:
            ticks.append(await asyncio.sleep(0))

    ticking = asyncio.ensure_future(tick())
    for number in range(600):
        tensors = [torch.full((size,), rank + number) for size in (1, 50_000 * (number % 3))]
        time.sleep(rng.choice([0, 0, 0, 0.0003]))
        if number % 50 == 0:
            await asyncio.gather(*(manager.communicator.all_reduce(t, SUM, name) for t in tensors))
        else:
            for tensor in tensors:
                await manager.communicator.all_reduce(tensor, SUM, name)
        assert all((tensor == 2 * number + 1).all() for tensor in tensors)
    await manager.initialize_world(alone := f"{name} {rank}", 0, 1)
    ticks.clear()
    while len(ticks) < 3:  # These never wait, and still let other tasks run.
        await manager.communicator.barrier(alone)
    ticking.cancel()


def test_collectives_keep_their_order_on_and_off_the_event_loop(name):
    with processes() as start:
        succeed(*(start(run, loop_of_collectives, name, rank) for rank in range(2)))


async def receive_much(manager, name):
    class Watched(torch.Tensor):
        def copy_(self, source):
            threads.add(threading.current_thread())
            return super().copy_(source)

    async with await both_members(manager, name) as second:
        source, threads = memmap_rpc.zeros(4 * MIB).add_(1), set()
        target = torch.zeros(8 * MIB)[::2].as_subclass(Watched)  # Strided, so torch does the copy.
        sending = asyncio.ensure_future(second.communicator.broadcast(source, 1, name))
        await asyncio.sleep(0.1)
        await asyncio.gather(sending, manager.communicator.broadcast(target, 1, name))
        assert (target == 1).all() and threads and threading.current_thread() not in threads


def test_large_collective_is_not_copied_on_the_receivers_event_loop(name):
    run(receive_much, name)


async def cancel_too_late(manager, name):
    async with await both_members(manager, name) as second:
        receiving = asyncio.ensure_future(
            manager.communicator.recv(tensor := torch.zeros(1), 1, name)
        )
        sending = asyncio.ensure_future(second.communicator.send(torch.ones(1), 0, name))
        await asyncio.sleep(0)
        eventually(lambda: tensor == 1)  # This blocks the loop, so the task has yet to hear of it.
        receiving.cancel()
        await asyncio.gather(receiving, sending, return_exceptions=True)
        assert receiving.cancelled() and manager.communicator.is_broken(name)


def test_cancelling_a_recv_that_took_its_message_breaks_the_world(name):
    run(cancel_too_late, name)


async def abandon_joins(manager, name):
    for rank in (0, 1):
        with pytest.raises(asyncio.TimeoutError):
            await asyncio.wait_for(manager.initialize_world(name, rank, 2, timeout=DEADLINE), 0.1)
    joining = asyncio.ensure_future(manager.initialize_world(name, 0, 2, timeout=DEADLINE))
    await asyncio.sleep(0.1)
    manager.cleanup()
    with pytest.raises(BrokenWorldException, match="removed"):
        await joining
    async with await both_members(manager, name) as second:
        await asyncio.gather(*(member.communicator.barrier(name) for member in (manager, second)))


def test_join_that_was_cancelled_or_removed_leaves_the_name_free(name):
    run(abandon_joins, name)


async def leave(manager, name):
    second = await both_members(manager, name)
    calls = [
        asyncio.ensure_future(m.communicator.recv(torch.ones(1), 1 - r, name))
        for r, m in enumerate((manager, second))
    ]
    await asyncio.sleep(0)
    second.remove_world(name)
    errors = await asyncio.gather(*calls, return_exceptions=True)
    assert all(isinstance(error, BrokenWorldException) for error in errors)
    assert [isinstance(error, BrokenError) for error in errors] == [True, False]
    assert [isinstance(error, ClosedError) for error in errors] == [False, True]
    assert second.cleanup() is None and manager.communicator.is_broken(name)


def test_leaving_fails_the_calls_that_wait_on_both_sides(name):
    run(leave, name)


async def misuse(manager, name):
    join, talk = manager.initialize_world, manager.communicator
    await join(name, 0, 1)
    for call, error, text in (
        (lambda: join(name, 0, 1), ValueError, "already"),
        (lambda: join("", 0, 1), TypeError, "name"),
        (lambda: join("other", 2, 2), ValueError, "rank must be from 0 to 1"),
        (lambda: join("other", 0, 1, "mpi"), ValueError, "'mpi'"),
        (lambda: join("other", 0, 1, device="cuda:0"), UnsupportedError, "nccl"),
        (lambda: join(f"{name}?", 0, 3, timeout=0.2), TimeoutError, r"ranks \[1, 2\] did not join"),
        (lambda: join(f"{name}?", 1, 2, timeout=0.2), TimeoutError, "Rank 0.*not found"),
        (lambda: talk.barrier("other"), ValueError, "no world 'other'"),
        (lambda: talk.all_reduce(torch.ones(1), name, name), TypeError, "ReduceOp"),
        (lambda: talk.broadcast(torch.ones(1), 1, name), ValueError, "root"),
        (lambda: talk.send(torch.ones(1), 0, name), ValueError, "no peer 0"),
    ):
        with pytest.raises(error, match=text):
            await call()
    await talk.barrier(name)


def test_bad_arguments_and_missing_members_are_named(name):
    run(misuse, name)


async def on_torchs_own_group(_, rank, path):
    """The adapter that "nccl" uses, over the one group of torch's that runs without a GPU."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    limit = datetime.timedelta(seconds=DEADLINE)
    world = engines.TorchWorld(dist.ProcessGroupGloo(dist.FileStore(str(path), 2), rank, 2, limit))
    await use_everything(communicator.Communicator({"w": world}), rank, 2, "w")
    world.close()


def test_world_can_run_on_a_process_group_of_torchs(tmp_path):
    with processes() as start:
        succeed(*(start(run, on_torchs_own_group, rank, tmp_path / "store") for rank in range(2)))


def test_example_goes_on_in_one_world_after_a_death_in_the_other():
    output = forked(EXAMPLES / "worlds.py", "--steps", 6).stdout
    assert "world2 rank 0: The world 'world2' is broken: rank 2 died" in output
    assert "world1 rank 0, step 6: [6, 106, 206]" in output
