"""Deaths, timeouts, shortages and damaged files, with real processes and real kills."""

import functools
import os
import resource
import signal
import threading
import time
import warnings

import psutil
import pytest
import torch
from harness import (
    CALLS,
    DEADLINE,
    MIB,
    ON_THE_RUNTIME,
    TORCHS,
    add_one,
    arena_files,
    die,
    drop_kept,
    eventually,
    fragile_world,
    identity,
    in_forked_child,
    keep,
    kept,
    kept_total,
    kill,
    large,
    live_bytes,
    rpc,
    suspend,
    total,
    via_async,
    via_remote,
    via_sync,
    world,
)
from tensordict import MemoryMappedTensor

import memmap_rpc
from memmap_rpc import by_value
from memmap_rpc.errors import OutOfMemoryError, PeerError, SharingError


@fragile_world(len(CALLS) + 2)
def test_dead_callee_is_named_at_once_and_the_others_go_on():
    for rank, call in enumerate(CALLS, 2):
        assert call(rank, total, large(1)) == MIB // 4
        for func, args in ((die, ()), (total, (large(),)), (int, ())):
            with pytest.raises(PeerError, match=f"worker{rank}"):  # Not the timeout's error.
                call(rank, func, *args)
        assert call(1, total, large(1)) == MIB // 4
    eventually(lambda: live_bytes() == 0)


def start_a_child_and_die():
    in_forked_child(functools.partial(time.sleep, 5))
    die()


@fragile_world(routes=ON_THE_RUNTIME)
def test_death_is_seen_though_the_callees_child_lives():
    with pytest.raises(PeerError, match="worker1"):
        rpc.rpc_sync(1, start_a_child_and_die, timeout=4)


def make_and_forward(to):
    via_sync(to, keep, large(1), "lent")
    via_sync(to, keep, memmap_rpc.zeros(5).add_(2), "shared")
    via_sync(to, keep, by_value(large(3)), "snapshot")


def forward_kept(to):
    for key, tensor in kept.items():
        via_sync(to, keep, tensor, key)


@fragile_world(3)
def test_delivered_tensors_outlive_whoever_made_or_forwarded_them():
    via_sync(1, make_and_forward, 2)
    via_sync(2, forward_kept, 0)
    kill(2)
    via_sync(1, churn)
    kill(1)
    churn()
    assert {key: x.unique().item() for key, x in kept.items()} == {
        "lent": 1,
        "shared": 2,
        "snapshot": 3,
    }


def churn():
    for value in range(20):
        memmap_rpc.share(large(-value))
        memmap_rpc.zeros(5)


def many_large(count):
    return [large(1) for _ in range(count)]


@fragile_world(routes=ON_THE_RUNTIME)
def test_survivor_frees_all_of_a_dead_owners_pool_but_what_it_holds():
    held = via_sync(1, many_large, 30)[7]
    kill(1)
    eventually(lambda: sum(arena_files().values()) < 1.1 * MIB)
    assert (held == 1).all()
    del held
    eventually(lambda: not arena_files())


@fragile_world(routes=ON_THE_RUNTIME)
def test_killed_reader_releases_its_lease():
    via_sync(1, keep, large())
    memmap_rpc._memory.settle()
    assert memmap_rpc.stats().bytes_pooled >= MIB
    kill(1)
    eventually(lambda: memmap_rpc.stats().bytes_pooled == 0)


def reply_while_the_caller_is_stopped(caller):
    """The caller reads nothing of the reply until its sender no longer exists."""
    own = os.getpid()

    def wake_caller():
        try:
            eventually(lambda: os.getppid() != own)
        finally:
            os.kill(caller, signal.SIGCONT)

    in_forked_child(wake_caller)
    result = large(4), memmap_rpc.zeros(3).add_(5)
    suspend(caller)
    threading.Timer(0.5, die).start()
    return result


@pytest.mark.parametrize("call", [via_sync, via_async])
@fragile_world()
def test_result_arrives_whole_when_its_sender_exits_right_after_replying(call):
    snapshot, shared = call(1, reply_while_the_caller_is_stopped, os.getpid())
    assert (snapshot == 4).all() and shared.tolist() == [5, 5, 5]


release = threading.Event()


def write_late(tensor):
    assert release.wait(DEADLINE)
    tensor.fill_(-1)
    kept["wrote"] = True
    return large(9)


def let_go():
    release.set()
    eventually(lambda: "wrote" in kept)


@pytest.mark.parametrize("call", ["sync", "async"])
@world(noisy=True)
def test_late_writer_touches_only_the_tensor_that_it_was_given(call):
    via_sync(1, total, large())
    given = large()
    with pytest.raises(RuntimeError, match=r"RPC ran for more than set timeout \(500 ms\)"):
        if call == "sync":
            rpc.rpc_sync(1, write_late, (given,), timeout=0.5)
        else:
            rpc.rpc_async(1, write_late, (given,), timeout=0.5).wait()
    del given
    others = [memmap_rpc.share(large(1)) for _ in range(8)]
    via_sync(1, let_go)
    assert all((other == 1).all() for other in others)
    del others
    eventually(lambda: live_bytes() + via_sync(1, live_bytes) == 0)


class CannotLoad:
    def __reduce__(self):
        return int, ("not a number",)


def fail(tensor):
    raise ValueError("as planned")


def unpicklable_result(tensor):
    return tensor, large(), threading.Lock()


def unloadable_result(tensor):
    return tensor, large(), CannotLoad()


@world(noisy=True)
def test_failed_and_forgotten_calls_raise_as_usual_and_leak_nothing():
    rref = rpc.RRef(1)  # A leaked fork of it would stall the shutdown.
    for call in CALLS:
        with pytest.raises(ValueError, match="(?s)On WorkerInfo.*as planned.*in fail"):
            call(1, fail, large())
        with pytest.raises(TypeError, match="cannot pickle"):
            call(1, identity, (rref, large(), threading.Lock()))
        with pytest.raises(RuntimeError, match="not a number"):
            call(1, identity, (rref, large(), CannotLoad()))
        with pytest.raises(RuntimeError, match="cannot pickle"):
            call(1, unpicklable_result, large())
        with pytest.raises(ValueError, match="not a number"):
            call(1, unloadable_result, large())
    rpc.rpc_async(1, many_large, (2,))
    rpc.remote(1, identity, (large(),))
    eventually(lambda: live_bytes() + via_sync(1, live_bytes) == 0)


@world()
def test_pool_gives_its_memory_back_and_threads_rest_when_idle():
    for call in CALLS:
        call(1, identity, (large(), by_value(large())))
    pids = os.getpid(), via_sync(1, os.getpid)
    eventually(lambda: not any(map(arena_files, pids)))
    assert memmap_rpc.stats().bytes_pooled == 0

    def wakeups():
        ours = [t.native_id for t in threading.enumerate() if t.name.startswith("memmap_rpc")]
        assert ours
        return sum(psutil.Process(thread).num_ctx_switches().voluntary for thread in ours)

    def is_still():
        before = wakeups()
        time.sleep(1.2)
        return wakeups() == before

    eventually(is_still)


@world(max_bytes=4 * MIB, noisy=True, routes=TORCHS)
def test_max_bytes_frees_idle_blocks_then_falls_back_or_raises():
    for size in (3 * MIB, MIB, 2 * MIB):  # Each fits only once the one before it is freed.
        assert memmap_rpc.empty(size, dtype=torch.uint8).numel() == size
    too_large = torch.ones(2 * MIB)
    for call in CALLS:
        assert call(1, total, by_value(too_large)) == 2 * MIB
        assert call(1, torch.Tensor.clone, by_value(too_large)).sum() == 2 * MIB
        assert call(1, len, b"x" * (8 * MIB)) == 8 * MIB
        call(1, add_one, too_large)
        assert (too_large.sub_(1) == 1).all()
    with pytest.raises(OutOfMemoryError, match="8(.004)? MiB.*max_bytes is 4 MiB"):
        memmap_rpc.share(too_large)
    for rank in (0, 1):
        [(reason, count)] = via_sync(rank, memmap_rpc.stats).fallbacks.items()
        assert "no shared memory" in reason and count >= len(CALLS)
    tensor = large()
    via_sync(1, add_one, tensor)
    assert tensor[0] == 1 and (too_large == 1).all()


def limit_descriptors(spare):
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    soft = hard if spare is None else max(map(int, os.listdir("/proc/self/fd"))) + 1 + spare
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@world(noisy=True)
def test_receiver_out_of_descriptors_raises_and_recovers():
    tensors = [torch.zeros(1).share_memory_() for _ in range(100)]
    via_sync(1, len, tensors[:1])
    via_sync(1, limit_descriptors, 5)
    with pytest.raises(RuntimeError, match="(?i)too many open files"):
        via_sync(1, len, tensors)
    via_sync(1, limit_descriptors, None)
    assert via_sync(1, len, tensors) == 100


@world(noisy=True)
def test_damaged_backing_file_gives_true_data_or_an_error_that_names_it(tmp_path):
    def named(name):
        return MemoryMappedTensor.from_tensor(torch.ones(5000), filename=tmp_path / name)

    deleted, replaced, short, known = map(named, ("deleted", "replaced", "short", "known"))
    ours = memmap_rpc.zeros(5000, path=tmp_path / "ours").add_(1)
    named("frozen")
    frozen = MemoryMappedTensor.from_filename(tmp_path / "frozen", torch.float, (5000,), mode="r")
    via_sync(1, total, known)
    for name in ("deleted", "replaced", "known", "ours"):
        (tmp_path / name).unlink()
    (tmp_path / "replaced").write_bytes(bytes(20000))
    os.truncate(tmp_path / "short", 100)
    for call in CALLS:
        for name, tensor in (("deleted", deleted), ("replaced", replaced), ("short", short)):
            for sent in (tensor, tensor.view(-1)):
                with pytest.raises(SharingError, match=str(tmp_path / name)):
                    call(1, total, sent)
        with pytest.raises(SharingError, match=f"{tmp_path / 'frozen'}.*read-only"):
            call(1, add_one, frozen)
        assert call(1, total, by_value(deleted)) == call(1, total, by_value(frozen)) == 5000
        for tensor in (known, ours):
            call(1, add_one, tensor)
    assert total(known) == total(ours) == 5000 * (1 + len(CALLS))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["frozen", "replaced", "short"]


def footprint():
    with open("/proc/self/maps") as maps:
        return len(os.listdir("/proc/self/fd")), sum("memmap_rpc" in line for line in maps)


def keep_all(tensors):
    kept.setdefault("all", []).extend(tensors)


def kept_values():
    return torch.stack([tensor[0] for tensor in kept["all"]])


@world()
def test_descriptors_and_mappings_grow_with_arenas_not_with_tensors():
    via_sync(1, keep_all, [memmap_rpc.zeros(1)])
    before = via_sync(1, footprint)
    for start in range(1, 10_001, 50):
        via_sync(1, keep_all, [memmap_rpc.empty(8).fill_(i) for i in range(start, start + 50)])
    after = via_sync(1, footprint)
    assert after[0] - before[0] <= 30 and after[1] - before[1] <= 25
    assert torch.equal(via_sync(1, kept_values), torch.arange(10_001.0))
    via_sync(1, drop_kept)


@world()
def test_fork_keeps_received_tensors_and_leaves_the_parents_calls_alone():
    held = [via_sync(1, large, 1)]
    reader, writer = os.pipe()

    def child():
        os.read(reader, 1)
        assert (held[0] == 1).all()

    wait = in_forked_child(child)
    held.clear()
    for value in range(2, 12):
        assert via_sync(1, large, value)[0] == value
    os.write(writer, b".")
    wait()


def hammer(to, count):
    for step in range(count):
        tensor = large(step)
        CALLS[step % len(CALLS)](to, add_one, tensor)
        assert tensor[0] == step + 1 == CALLS[step % len(CALLS)](to, large, step + 1)[-1]


def hammer_from_threads(targets, count):
    warnings.simplefilter("error")
    done = []
    threads = [
        threading.Thread(target=lambda to=to: done.append(hammer(to, count))) for to in targets
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(DEADLINE)
    return len(done)


@fragile_world(num_worker_threads=2)
def test_two_rpc_threads_with_calls_both_ways_do_not_deadlock():
    theirs = rpc.rpc_async(1, hammer_from_threads, ([0] * 3, 20))
    assert hammer_from_threads([1] * 3, 20) == 3 == theirs.wait()


@world()
def test_sixteen_threads_call_at_once_and_lend_one_tensor_together():
    assert hammer_from_threads([1] * 16, 8) == 16
    tensor, copied = torch.zeros(16, MIB // 4), memmap_rpc.stats().bytes_copied
    threads = [threading.Thread(target=via_sync, args=(1, add_one, row)) for row in tensor]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(DEADLINE)
    assert (tensor == 1).all() and memmap_rpc.stats().bytes_copied - copied == tensor.nbytes


@world(8)
def test_eight_workers_call_each_other():
    calls = [rpc.rpc_async(rank, hammer_from_threads, (range(8), 2)) for rank in range(8)]
    assert torch.futures.wait_all(calls) == [8] * 8


def stay_stock():
    pass


@fragile_world(setups={1: stay_stock}, routes=["direct"])
def test_callee_that_is_not_enabled_gets_copies_or_a_clear_error():
    for call in CALLS:
        assert call(1, total, torch.ones(3)) == 3
        assert call(1, total, by_value(large(1))) == MIB // 4
        for tensor in (large(), memmap_rpc.zeros(1)):
            with pytest.raises(SharingError, match=r"worker1.*enable\(\)"):
                call(1, add_one, tensor)
    via_sync(1, memmap_rpc.enable)
    via_remote(1, keep, tensor)
    tensor += 1
    assert via_sync(1, kept_total) == 1


@fragile_world(setups={0: stay_stock}, routes=["direct"])
def test_caller_that_is_not_enabled_gets_copies_or_a_clear_error():
    for call in CALLS:
        assert call(1, identity, torch.ones(3)).tolist() == [1, 1, 1]
        with pytest.raises(RuntimeError, match=r"enable\(\)"):
            call(1, memmap_rpc.zeros, 3)


@world()
def test_stream_of_files_does_not_use_up_the_callees_descriptors():
    callee = psutil.Process(via_sync(1, os.getpid))
    before = callee.num_fds()
    for number in range(300):  # As from a DataLoader.
        assert via_sync(1, total, torch.full((2,), number).share_memory_()) == 2 * number
    assert callee.num_fds() < before + 50
