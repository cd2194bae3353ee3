"""No value is freed while a worker holds a ref to it, and none outlives its last holder."""

import contextlib
import enum
import gc
import os
import random
import signal
import time
import weakref

import pytest
import torch
from harness import (
    CALLS,
    DEADLINE,
    ON_THE_RUNTIME,
    die,
    drop_kept,
    eventually,
    fragile_world,
    identity,
    keep,
    kept,
    kill,
    rpc,
    script,
    suspend,
    via_sync,
    world,
)
from runtimes import WAYS, call, here, remote, runtime, submit, workers

import memmap_rpc
from memmap_rpc._runtime import handover
from memmap_rpc.errors import BrokenError

held = {}  # Refs, by the label of their value.
alive = weakref.WeakValueDictionary()


class Value:
    def __init__(self, label=0, seconds=0):
        time.sleep(seconds)
        self.label, alive[label] = label, self


def labels_alive():
    return set(alive)


def peer_at(place):
    return here["runtime"].peer(*place)


def create(label, owner, seconds):
    held[label] = remote(peer_at(owner), Value, label, seconds)


def own(label):
    held[label] = here["runtime"].own(Value(label))


def hold(label, ref):
    held[label] = ref


def give(label, to, way):
    WAYS[way](peer_at(to), hold, label, held[label])


def give_and_drop(label, to):
    """The giver lets go before the receiver has so much as read the message."""
    future = submit(peer_at(to), hold, label, held.pop(label))
    future.wait()


def take(label, source, way):
    held[label] = WAYS[way](peer_at(source), held_ref, label)


def held_ref(label, seconds=0):
    ref = held[label]
    time.sleep(seconds)
    return ref


def ask_and_time_out(label, source, way):
    with contextlib.suppress(RuntimeError):
        WAYS[way](peer_at(source), held_ref, label, 0.02, timeout=0.001)


class CannotLoad:
    def __reduce__(self):
        return int, ("not a number",)


def give_in_vain(label, to):
    try:  # Not pytest.raises, whose record of the error would keep the ref in a cycle.
        call(peer_at(to), hold, CannotLoad(), held[label])
    except RuntimeError as error:
        return str(error)


def pass_around(label, others):
    """Keeps refs in flight, for a kill to land among."""
    while True:
        for to in others:
            with contextlib.suppress(RuntimeError):
                call(peer_at(to), type, held[label])


def drop(label):
    del held[label]


def fetch_all():
    found = {}
    for label, ref in list(held.items()):
        with contextlib.suppress(BrokenError):
            found[label] = ref.to_here(10).label
    return found


def table_size():
    return len(here["runtime"].table)


@pytest.mark.parametrize("seed", range(3))
def test_refs_are_forwarded_dropped_timed_out_and_killed_in_random_order(seed):
    rng, owners, holders, running = random.Random(seed), {}, {}, {}
    with runtime("driver") as driver, workers(driver) as start:

        def place(peer):
            return peer.address, peer.name

        def check():
            for peer in running:
                mine = {label for label in owners if peer in holders[label]}
                assert call(peer, fetch_all) == {k: k for k in mine if owners[k] in running}
                owned = {label for label in owners if owners[label] is peer and holders[label]}
                eventually(lambda peer=peer, owned=owned: call(peer, labels_alive) == owned)

        for step in range(400):
            while len(running) < 4:
                process, peer = start(f"worker{step}.{len(running)}")
                running[peer] = process
            one, other, way = *rng.choices(list(running), k=2), rng.randrange(len(WAYS))
            label = rng.choice([k for k in holders if one in holders[k]] or [None])
            [what] = rng.choices(range(9), (4, 2, 5, 5, 4, 2, 1, 6, 0.5))
            if what == 0:
                call(one, create, step, place(other), rng.choice((0, 0, 0.005)))
                owners[step], holders[step] = other, {one}
            elif what == 1:
                call(one, own, step)
                owners[step], holders[step] = one, {one}
            elif label is None:
                continue
            elif what == 2:
                call(one, give, label, place(other), way)
                holders[label].add(other)
            elif what == 3:
                call(one, give_and_drop, label, place(other))
                holders[label] = holders[label] - {one} | {other}
            elif what == 4:
                call(other, take, label, place(one), way)
                holders[label].add(other)
            elif what == 5:
                call(other, ask_and_time_out, label, place(one), way)
            elif what == 6:
                assert "not a number" in call(one, give_in_vain, label, place(other))
            elif what == 7:
                call(one, drop, label)
                holders[label].remove(one)
            else:
                submit(one, pass_around, label, list(map(place, running)))
                time.sleep(rng.uniform(0.001, 0.01))
                running.pop(one).kill()
                for each in holders.values():
                    each.discard(one)
            if step % 50 == 49:
                check()
        for label, each in holders.items():
            while each:
                call(each.pop(), drop, label)
        check()
        eventually(lambda: not any(call(peer, table_size) for peer in running))


def drop_one_and_give_another(to):
    time.sleep(0.1)  # The owner stops spinning.
    drop("dropped")
    give("given", to, 0)


def test_value_is_freed_though_the_next_message_to_its_owner_does_not_wake_it():
    with runtime("driver") as driver, workers(driver) as start:
        owner, holder, receiver = (start(name)[1] for name in ("owner", "holder", "receiver"))
        for label in ("dropped", "given"):
            call(holder, create, label, (owner.address, "owner"), 0)
        call(holder, drop_one_and_give_another, (receiver.address, "receiver"))
        # Sooner than the idle connection closes, which would wake the owner too.
        eventually(lambda: call(owner, labels_alive) == {"given"}, seconds=8)


def die_after_telling_the_owner(label, to):
    handover.hand_over([held[label]], peer_at(to), time.monotonic() + DEADLINE)
    die()


def test_gift_that_a_dead_worker_never_delivered_is_released():
    with runtime("driver") as driver, workers(driver) as start:
        owner, giver, receiver = (start(name)[1] for name in ("owner", "giver", "receiver"))
        for label in ("lost", "delivered"):
            call(giver, create, label, (owner.address, "owner"), 0)
        call(giver, give, "delivered", (receiver.address, "receiver"), 0)
        with pytest.raises(BrokenError):
            call(giver, die_after_telling_the_owner, "lost", (receiver.address, "receiver"))
        eventually(lambda: call(owner, labels_alive) == {"delivered"})
        assert call(receiver, fetch_all) == {"delivered": "delivered"}


def reply_once_dead(label, caller):
    os.kill(caller, signal.SIGKILL)
    eventually(lambda: "lost" not in alive)
    return held.pop(label)


def ask_to_be_killed(label, source):
    call(peer_at(source), reply_once_dead, label, os.getpid())


@pytest.mark.parametrize("way", ["owner's request", "holder's request", "reply"])
def test_ref_that_is_sent_to_a_worker_known_to_be_dead_is_released(way):
    with runtime("driver") as driver, workers(driver) as start:
        owner, holder, doomed = (start(name)[1] for name in ("owner", "holder", "doomed"))
        giver, place = holder if way == "holder's request" else owner, (owner.address, "owner")
        call(doomed, create, "lost", place, 0)
        call(giver, *((own, "given") if giver is owner else (create, "given", place, 0)))
        eventually(lambda: call(owner, labels_alive) == {"lost", "given"})
        with pytest.raises(BrokenError):
            call(doomed, *((ask_to_be_killed, "given", place) if way == "reply" else (die,)))
        eventually(lambda: "lost" not in call(owner, labels_alive))
        if way != "reply":
            with pytest.raises(RuntimeError, match="doomed"):
                call(giver, give_and_drop, "given", (doomed.address, "doomed"))
        eventually(lambda: not call(owner, labels_alive) and not call(owner, table_size))


# Under torch's RPC.


def label_of(rref):
    return rref.to_here().label, rref.owner().name, rref.confirmed_by_owner()


def many_rrefs():
    return [rpc.RRef([number]) for number in range(60)]


@fragile_world(3, routes=["direct"])
def test_stopped_owner_does_not_hold_up_a_call_once_for_each_of_its_rrefs():
    rrefs = via_sync(1, many_rrefs)
    suspend(via_sync(1, os.getpid))
    assert rpc.rpc_sync(2, len, (rrefs,), timeout=30) == 60


def anything_alive():
    return any(via_sync(rank, labels_alive) for rank in range(3))


@world(3)
def test_rref_of_any_kind_and_owner_is_an_argument_and_is_freed_afterwards(route):
    for owner in range(3):
        for rref in (rpc.remote(owner, Value, (1,)), via_sync(owner, new_rref, 1)):
            before = memmap_rpc.stats().tensorpipe_calls
            for call_by in CALLS:
                for rank in range(3):
                    assert call_by(rank, label_of, rref)[:2] == (1, f"worker{owner}")
                    assert label_of(call_by(rank, identity, rref))[:2] == (1, f"worker{owner}")
            assert route != "direct" or memmap_rpc.stats().tensorpipe_calls == before
        del rref
        eventually(lambda: not anything_alive())


def new_rref(label):
    return rpc.RRef(Value(label))


def bounce(rref, hops):
    kept["hops"] = hops
    if hops:
        rpc.rpc_async(1 - rpc.get_worker_info().id, bounce, (rref, hops - 1))
        rpc.rpc_async(1 - rpc.get_worker_info().id, type, (rref,))


def forks():
    return int(rpc._rref_context_get_debug_info()["num_forks"])


@world(routes=["direct"])
def test_torchs_rref_leaves_no_fork_behind_however_often_it_is_passed():
    rref = rpc.RRef(torch.ones(1))
    assert all(via_sync(1, bool, rref) for _ in range(50))
    bounce(rref, 200)
    eventually(lambda: kept["hops"] == 0 and forks() == 0)


@fragile_world(3, routes=ON_THE_RUNTIME)
def test_dead_holders_refs_are_released_and_a_dead_owner_is_named():
    via_sync(2, keep, rpc.remote(1, Value, ("held by 2",)))
    rref = rpc.remote(2, Value)
    assert rref.to_here().label == 0 and via_sync(1, labels_alive) == {"held by 2"}
    kill(2)
    eventually(lambda: not via_sync(1, labels_alive))
    for use in (rref.to_here, lambda: rref.rpc_sync().label(), rpc.remote(2, int).to_here):
        with pytest.raises(BrokenError, match="worker2"):
            use()


@fragile_world(routes=["direct"])
def test_torchs_rref_is_freed_though_a_worker_that_once_had_it_was_killed():
    rref = new_rref(1)
    for _ in range(3):
        via_sync(1, bool, rref)
    eventually(lambda: forks() == 0)
    kill(1)
    del rref
    eventually(lambda: not labels_alive())


def forward(rref):
    kept["call"] = rpc.rpc_async(2, hold, ("forwarded", rref))


def label_of_forwarded():
    eventually(lambda: "forwarded" in held)
    return held["forwarded"].to_here(10).label


@fragile_world(3, routes=["direct"])
def test_rref_that_a_worker_passed_on_just_before_it_died_keeps_its_value():
    rref, receiver = new_rref(7), via_sync(2, os.getpid)
    via_sync(1, via_sync, 2, int)  # The two are connected.
    suspend(receiver)
    via_sync(1, forward, rref)
    kill(1)
    del rref
    os.kill(receiver, signal.SIGCONT)
    assert via_sync(2, label_of_forwarded) == 7


class Color(enum.Enum):
    RED = 1


def number_of(color: Color) -> int:
    return color.value


def teach_color():
    script(number_of)


@world(routes=["direct"])
def test_rref_of_a_type_that_torch_cannot_return_to_its_owner_is_passed_and_freed():
    teach_color()
    via_sync(1, teach_color)
    rref = rpc.RRef(Color.RED)
    assert [via_sync(1, bool, rref) for _ in range(4)] == [True] * 4
    del rref
    eventually(lambda: forks() == 0)


class Point:
    def __init__(self, x: int):
        self.x = x


@fragile_world(routes=["direct"])
def test_rref_of_a_type_that_the_receiver_lacks_fails_alike_each_time():
    rref = rpc.RRef(script(Point)(1))
    for _ in range(4):
        with pytest.raises(RuntimeError, match="Point"):
            via_sync(1, bool, rref)


def profile_until_set(flag):
    with rpc._server_process_global_profile() as profile:
        flag[0] = 1
        eventually(lambda: flag[0] == 2)
    return len(profile.process_global_function_events)


@fragile_world(routes=["direct"])
def test_dropping_an_rref_adds_nothing_to_the_profile_of_a_worker_that_had_it():
    rref, flag = new_rref(1), memmap_rpc.zeros(1)
    via_sync(1, bool, rref)
    eventually(lambda: forks() == 0)
    requests = rpc.rpc_async(1, profile_until_set, (flag,))
    eventually(lambda: flag[0] == 1)
    del rref
    eventually(lambda: not labels_alive())
    flag[0] = 2
    assert requests.wait() == 0


@world(routes=ON_THE_RUNTIME)
def test_owner_keeps_a_value_only_while_its_ref_has_a_holder():
    rref = rpc.remote(1, Value, (1,))
    rref.to_here()
    assert via_sync(1, labels_alive) == {1} and rref.confirmed_by_owner()
    late = rpc.remote(1, Value, (2, 0.3), timeout=0.01)
    with pytest.raises(RuntimeError, match="RPC ran for more than"):
        late._owner.creation_of(late).wait()
    with pytest.raises(RuntimeError, match="RRef creation"):
        late.to_here()
    eventually(lambda: via_sync(1, labels_alive) == {1, 2})
    del rref, late
    eventually(lambda: not via_sync(1, labels_alive))


class Refusing(Value):
    def refuse(self, value):
        raise KeyError(value.tolist())

    @torch.distributed.rpc.functions.async_execution
    def refuse_later(self, value):
        raise KeyError(value.tolist())


@world(noisy=True)
def test_failed_call_of_a_method_keeps_neither_its_object_nor_its_argument():
    rref = rpc.remote(1, Refusing, (1, 0.05))
    for name in ("refuse", "refuse", "refuse_later", "misspelled"):
        argument = torch.tensor([7])
        reference, call = weakref.ref(argument), getattr(rref.rpc_async(), name)(argument)
        with pytest.raises(Exception, match=name if name == "misspelled" else r"KeyError.*\[7\]"):
            call.wait()
        del argument, call
        eventually(lambda reference=reference: gc.collect() >= 0 and reference() is None)
    del rref
    eventually(lambda: gc.collect() >= 0 and not via_sync(1, labels_alive))


def weight():
    return torch.ones(2, requires_grad=True)


def doubled_sum(rref):
    return 2 * rref.local_value().sum()


def gradient(rref, context):
    return rpc.autograd.get_gradients(context)[rref.local_value()].tolist()


@world()
def test_first_asynchronous_call_of_a_method_carries_gradients():
    rref, x = rpc.remote(1, identity, (torch.full((2,), 3.0),)), weight()
    with rpc.autograd.context() as context:
        rpc.autograd.backward(context, [rref.rpc_async().mul(x).wait().sum()])
        assert rpc.autograd.get_gradients(context)[x].tolist() == [3, 3]


@world(routes=["direct"])
def test_rref_of_a_direct_remote_works_wherever_torchs_does(tmp_path):
    rref = rpc.remote(1, weight)
    assert isinstance(rref, rpc.PyRRef) and not isinstance(rref, rpc.RRef)
    assert rref.owner() == rpc.get_worker_info(1) and not rref.is_owner()
    with pytest.raises(RuntimeError, match="Call it on owner"):
        rref.local_value()
    with pytest.raises(RuntimeError, match="Can not pickle rref"):
        torch.save(rref, tmp_path / "saved")
    with rpc.autograd.context() as context:
        rpc.autograd.backward(context, [3 * rref.to_here().sum()])
        assert via_sync(1, gradient, rref, context) == [3, 3]
    loss = rpc.remote(1, doubled_sum, (rref,))
    with rpc.autograd.context() as context:
        via_sync(1, int)  # The owner must have heard of the context.
        loss.backward(context)
        assert via_sync(1, gradient, rref, context) == [2, 2]
    assert rpc.RRef([rref]).local_value()[0].to_here().tolist() == [1, 1]
    assert rref.rpc_sync().tolist() == [1, 1]
    memmap_rpc.disable()
    assert via_sync(1, doubled_sum, rref) == 4 and rref.rpc_sync().tolist() == [1, 1]
    assert rref.to_here().tolist() == [1, 1]


def stay_stock():
    pass


@fragile_world(3, setups={2: stay_stock}, routes=["direct"])
def test_worker_that_is_not_enabled_can_be_given_a_ref():
    rref = rpc.remote(1, Value, (1, 0.2))
    via_sync(2, keep, rref)
    del rref
    assert via_sync(2, label_of_kept) == 1
    via_sync(2, drop_kept)
    eventually(lambda: not via_sync(1, labels_alive))


def label_of_kept():
    return kept["x"].to_here().label
