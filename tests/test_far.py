"""`memmap_rpc.rpc` between hosts: keys, silence, and what the engine must keep whole."""

import concurrent.futures
import ctypes
import os
import pickle
import re
import resource
import signal
import socket
import subprocess
import time

import numpy as np
import psutil
import pytest
import test_batched
import test_devices
import test_serving
import torch
import zmq
from containers import ADDRESSES, INTERFACE, contain, two_hosts
from harness import (
    CALLS,
    DEADLINE,
    MIB,
    drop_kept,
    eventually,
    get_kept,
    identity,
    keep,
    kept,
    processes,
    rpc,
    suspend,
    via_sync,
)
from test_membership import Puppet, all_do, join, shutdown
from test_refs import Value, labels_alive

from memmap_rpc._net import VERSION
from memmap_rpc._rpc.group import state
from memmap_rpc.errors import BrokenError, MemmapRpcError, MismatchError, PeerError

URL = f"tcp://{ADDRESSES[0]}:29500"
NEAR, FAR = 1, 2


class Cluster:
    """Ranks 0 and 1 are on one host, and rank 2 is on the other."""

    def __init__(self, hosts, start):
        self.hosts, self._start = hosts, start

    def puppet(self, rank, **environment):
        given = {"MEMMAP_RPC_KEY": "secret", **environment}
        return Puppet(self._start, contain, self.hosts[rank == FAR], **given)

    def group(self, **environment):
        puppets = [self.puppet(rank, **environment).begin(join, URL, rank) for rank in range(3)]
        for puppet in puppets:
            puppet.result()
        return puppets

    def slow_down(self, rate):
        """The queue drops nothing, since TCP's waits after a loss can outlast a short heartbeat."""
        for host in self.hosts:
            shape = f"qdisc add dev {INTERFACE} root tbf rate {rate} burst 64k limit 8mb"
            subprocess.run(["tc", "-n", host, *shape.split()], check=True, timeout=DEADLINE)

    def set_link(self, how):
        command = ["ip", "-n", self.hosts[1], "link", "set", INTERFACE, how]
        subprocess.run(command, check=True, timeout=DEADLINE)


@pytest.fixture
def cluster():
    with two_hosts() as hosts, processes() as start:
        yield Cluster(hosts, start)


def summary(tensors):
    return [
        (t.dtype, t.shape, t.stride() if t.layout is torch.strided else t.layout) for t in tensors
    ]


def check_tensors():
    matrix = torch.rand(1024, 1024)
    tensors = [matrix, matrix.t(), matrix[5], torch.rand(MIB, dtype=torch.cdouble), torch.ones(0)]
    tensors += [torch.rand(MIB, 2)[:, 0].half(), torch.eye(3).to_sparse(), torch.tensor(7)]
    for call in CALLS:
        back = call(FAR, identity, tensors)
        assert summary(back) == summary(tensors)
        torch.testing.assert_close(back, tensors, rtol=0, atol=0)
        back[2].zero_()
        assert back[0][5].sum() == 0 < matrix[5].sum()  # Aliases stay aliases, of a copy.
    huge = [torch.rand(7 * MIB + 1), torch.rand(MIB), torch.rand(9 * MIB)]  # Two go in pieces.
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        for back in threads.map(lambda call: call(FAR, identity, huge), CALLS * 2):
            assert summary(back) == summary(huge) and all(map(torch.equal, back, huge))
    assert via_sync(FAR, identity, bytes(20 * MIB)) == bytes(20 * MIB)
    tensor, calls = torch.zeros(4 * MIB), []
    for _ in range(10):  # What is sent is what the tensor held at the call.
        calls.append(rpc.rpc_async(FAR, torch.unique_consecutive, (tensor.add_(1),)))
    assert [each.tolist() for each in torch.futures.wait_all(calls)] == [[n] for n in range(1, 11)]
    assert via_sync(FAR, identity, [*matrix[:200].clone().unbind()])[7].equal(matrix[7])
    many = [rpc.rpc_async(FAR, abs, (-number,)) for number in range(20_000)]
    assert torch.futures.wait_all(many) == [*range(20_000)]


def test_tensors_arrive_whole(cluster):
    puppets = cluster.group()
    puppets[0].do(check_tensors)
    all_do(puppets, shutdown)


class Bomb:
    def __reduce__(self):
        return keep, ("unpickled",)


def is_untouched():
    return not kept


def endpoint():
    return state.group.runtime.address


def knock(address):
    """What a stranger is told who skips the handshake, or fails it, and then sends a call."""
    call = b"M\x02" + bytes(22 + 24) + pickle.dumps(Bomb())
    hello = b"H%c" % VERSION + bytes(16) + address.encode() + b" stranger stranger"
    with zmq.Context() as context, context.socket(zmq.DEALER) as dealer:
        dealer.set(zmq.RCVTIMEO, 1000 * DEADLINE)
        dealer.set(zmq.ROUTING_ID, b"-" * 17)
        dealer.connect(address.split("|")[2])
        for message in (call, b"", hello, b"P" + bytes(32), call, hello, call, call):
            dealer.send(message)
        answers = (answer for answer in iter(dealer.recv, None) if answer)
        return [next(answers)[:1] for _ in range(4)]


def routes():
    return list(state.group.runtime._gateway._callers)


def send_a_bomb(to):
    via_sync(to, identity, Bomb())


def test_worker_without_the_key_is_refused_before_anything_is_unpickled(cluster):
    puppets = cluster.group()
    stranger = cluster.puppet(FAR, MEMMAP_RPC_KEY="guess")
    assert stranger.do(knock, puppets[0].do(endpoint)) == [b"C", b"R", b"C", b"R"]
    puppets[FAR].kill()
    with pytest.raises(PeerError, match="same MEMMAP_RPC_KEY"):
        stranger.do(join, URL, FAR)
    assert puppets[0].do(is_untouched)
    (puppet := cluster.puppet(FAR)).do(join, URL, FAR)
    puppet.do(send_a_bomb, 0)
    assert not puppets[0].do(is_untouched)
    # A caller is known by its route, so that must not be one of ZeroMQ's own, which count up.
    assert {len(route) for route in puppets[0].do(routes)} == {17}


def call_an_impostor():
    with zmq.Context() as context, context.socket(zmq.ROUTER) as impostor:
        impostor.set(zmq.RCVTIMEO, 1000 * DEADLINE)
        impostor.set(zmq.LINGER, 0)
        impostor.bind("tcp://127.0.0.1:*")
        address = f"impostor|elsewhere|{impostor.get_string(zmq.LAST_ENDPOINT)}"
        peer = state.group.runtime.peer(address, "impostor")
        with concurrent.futures.ThreadPoolExecutor(1) as thread:
            call = thread.submit(lambda: peer.serve(int, (), 10).wait())
            route, _ = impostor.recv_multipart()
            for answer in (b"C" + bytes(16 + 32), b"W"):
                impostor.send_multipart([route, answer])
            with pytest.raises(PeerError, match="same MEMMAP_RPC_KEY"):
                call.result(DEADLINE)
        assert not impostor.poll(100)  # It has got neither a signature nor the call.


def test_callee_without_the_key_is_told_nothing(cluster):
    cluster.group()[0].do(call_an_impostor)


def entangle():
    via_sync(FAR, keep, rpc.remote(NEAR, Value, ("held by the victim",)))
    kept["owned"] = rpc.remote(FAR, Value)
    kept["owned"].to_here()
    kept["call"] = rpc.rpc_async(FAR, time.sleep, (DEADLINE,), timeout=0)


def check_released():
    for use in (kept["call"].wait, kept["owned"].to_here):
        with pytest.raises(BrokenError, match="worker2.*host cannot be reached"):
            use()
    eventually(lambda: not via_sync(NEAR, labels_alive))


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(round(1e6 * seconds))


def call_a_busy_worker():
    calls = [rpc.rpc_async(FAR, hold_the_gil, (1.5,))]
    torch.futures.wait_all(calls + [rpc.rpc_async(FAR, int) for _ in range(5000)])


def fetch_kept():
    return kept["x"].to_here()


def test_silent_host_is_noticed_and_stays_out_until_it_is_replaced(cluster):
    first, second, far = cluster.group(MEMMAP_RPC_HEARTBEAT_TIMEOUT="1")
    first.do(call_a_busy_worker)  # A busy worker is not a silent one.
    first.do(entangle)
    cluster.set_link("down")
    first.do(check_released)
    cluster.set_link("up")
    with pytest.raises(PeerError):  # Its refs were dropped, so it must not be served again.
        far.do(fetch_kept)
    far.kill()
    (far := cluster.puppet(FAR)).do(join, URL, FAR)
    assert first.do(via_sync, FAR, abs, -1) == far.do(via_sync, NEAR, abs, -1) == 1
    all_do([first, second, far], shutdown)


def test_replacement_does_not_wait_for_a_predecessor_that_the_group_has_given_up(cluster):
    first, second, far = cluster.group(MEMMAP_RPC_HEARTBEAT_TIMEOUT="1")
    first.do(via_sync, FAR, int)
    for child in psutil.Process(far.process.pid).children():
        suspend(child.pid)
    with pytest.raises(BrokenError):
        first.do(via_sync, FAR, int)
    (moved := cluster.puppet(NEAR, MEMMAP_RPC_HEARTBEAT_TIMEOUT="1000")).do(join, URL, FAR)
    assert second.do(via_sync, FAR, abs, -1) == 1
    all_do([first, second, moved], shutdown)


def give_up_connections():
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        endpoint = f"tcp://127.0.0.1:{closed_port.getsockname()[1]}"
        for _ in range(300):  # Each is closed while ZeroMQ is about to report its failure.
            state.group.runtime._gateway.connect(endpoint, "nobody", b"").close()


def test_worker_still_talks_after_it_has_closed_failing_connections(cluster):
    first, _, far = puppets = cluster.group()
    first.do(give_up_connections)
    assert first.do(via_sync, FAR, abs, -1) == far.do(via_sync, 0, abs, -1) == 1
    all_do(puppets, shutdown)


def pass_on_and_exit():
    via_sync(NEAR, keep, rpc.remote(0, Value, ("passed on",)))
    os._exit(0)


def label_of_kept():
    return kept["x"].to_here().label


def test_ref_that_a_far_worker_passed_on_outlives_that_worker(cluster):
    first, second, _ = cluster.group()
    with pytest.raises(BrokenError, match="worker2"):
        first.do(via_sync, FAR, pass_on_and_exit)
    assert second.do(label_of_kept) == "passed on"
    second.do(drop_kept)
    eventually(lambda: not first.do(labels_alive))


def test_worker_that_would_listen_on_loopback_alone_says_so(cluster):
    first = cluster.puppet(0, TP_SOCKET_IFNAME="lo").begin(join, URL, 0, 2)
    cluster.puppet(FAR).begin(join, URL, 1, 2)
    with pytest.raises(MemmapRpcError, match="could not reach this worker at 127.0.0.1"):
        first.result()


@pytest.mark.parametrize("loopback", [0, 1])
def test_dynamic_group_says_so_too(cluster, loopback):
    first, second = (
        cluster.puppet(host, **({"TP_SOCKET_IFNAME": "lo"} if rank == loopback else {}))
        for rank, host in enumerate((0, FAR))
    )
    first.do(join, URL, 0, None)
    with pytest.raises(MemmapRpcError, match="could not reach (worker0|this worker) at 127.0.0.1"):
        second.do(join, URL, 1, None)


def test_default_key_is_a_private_file_that_hosts_must_have_in_common(cluster, tmp_path):
    def start_all(far_home):
        homes = [str(tmp_path / home) for home in ("near", "near", far_home)]
        return [
            cluster.puppet(rank, MEMMAP_RPC_KEY="", XDG_CONFIG_HOME=home).begin(join, URL, rank)
            for rank, home in enumerate(homes)
        ]

    for puppet in (puppets := start_all("far")):
        with pytest.raises(MismatchError, match="another key.*copy the file"):
            puppet.result()
    for puppet in puppets:
        puppet.kill()
    [key] = (tmp_path / "near" / "memmap_rpc").iterdir()
    assert (key.name, key.stat().st_mode & 0o777, len(key.read_text())) == ("key", 0o600, 65)
    for puppet in (puppets := start_all("near")):
        puppet.result()
    assert puppets[0].do(via_sync, FAR, abs, -1) == 1


def note_values(tensor):
    kept.setdefault("seen", []).append(tensor.unique().tolist())


def refill_after_a_timeout():
    tensor = torch.zeros(4 * MIB)
    via_sync(FAR, int)
    with pytest.raises(RuntimeError, match="timeout"):
        rpc.rpc_sync(FAR, note_values, (tensor,), timeout=0.1)
    via_sync(FAR, note_values, tensor.fill_(1)[: MIB // 2])
    return via_sync(FAR, get_kept, "seen")


def test_send_that_outlasts_its_timeout_is_never_run_on_torn_data(cluster):
    first, *_ = cluster.group()
    cluster.slow_down("100mbit")
    assert first.do(refill_after_a_timeout) == [[1]]


def send_slowly():
    for large in (bytes(2 * MIB), np.ones(MIB // 4), [*map(torch.ones, [512] * 1024)]):
        assert via_sync(FAR, len, large) == len(large)
    assert via_sync(FAR, torch.ones, MIB // 2).sum() == MIB // 2


def test_message_may_take_longer_than_the_heartbeat(cluster):
    first, *_ = puppets = cluster.group(MEMMAP_RPC_HEARTBEAT_TIMEOUT="1")
    cluster.slow_down("12mbit")
    first.do(send_slowly)
    all_do(puppets, shutdown)


def send_into_silence():
    with pytest.raises(BrokenError, match="worker2.*host cannot be reached"):
        rpc.rpc_sync(FAR, len, (torch.ones(4 * MIB),), timeout=0)


def test_link_that_goes_down_with_data_queued_is_noticed(cluster):
    first, second, _ = cluster.group(MEMMAP_RPC_HEARTBEAT_TIMEOUT="1")
    first.do(via_sync, FAR, int)
    cluster.set_link("down")
    first.do(send_into_silence)
    all_do([first, second], shutdown)


def take_a_ref():
    kept["x"] = rpc.remote(0, Value, ("dropped",))
    kept["x"].to_here()


def pass_it_on():
    via_sync(NEAR, keep, kept["x"])


def test_ref_from_a_worker_that_its_owner_has_given_up_raises_promptly(cluster):
    first, second, far = cluster.group(MEMMAP_RPC_HEARTBEAT_TIMEOUT="1000")
    far.do(take_a_ref)
    first.do(give_up_the_far_worker)
    eventually(lambda: not first.do(labels_alive))
    far.do(pass_it_on)
    with pytest.raises(BrokenError, match="worker0"):
        second.do(label_of_kept)


def give_up_the_far_worker():
    state.group.peers[FAR].declare_dead()


def call_with_few_descriptors():
    limits, failures = resource.getrlimit(resource.RLIMIT_NOFILE), 0
    for spare in range(12):
        held = [os.open(os.devnull, os.O_RDONLY) for _ in range(100)]
        resource.setrlimit(resource.RLIMIT_NOFILE, (held[-1] + 1 + spare, limits[1]))
        try:
            via_sync(FAR, int)
        except PeerError as error:
            assert type(error) is PeerError and re.search("many open|ulimit", str(error)), error
            failures += 1
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        for fd in held:
            os.close(fd)
    assert failures and via_sync(FAR, abs, -1) == 1


def test_shortage_of_descriptors_fails_only_its_calls(cluster):
    first, *_others = cluster.group()
    first.do(call_with_few_descriptors)


def fork_and_die():
    if not os.fork():
        time.sleep(DEADLINE)
    os.kill(os.getpid(), signal.SIGKILL)


def lose_a_worker_with_a_child():
    via_sync(FAR, via_sync, 0, int)
    with pytest.raises(BrokenError, match="worker2"):
        rpc.rpc_sync(FAR, fork_and_die, timeout=20)


def in_network(network, func, *args):
    """Without process ids of its own, whose end would take a forked child along."""
    with open(f"/run/netns/{network}") as namespace:
        assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.setsid()
    func(*args)


def test_killed_worker_is_noticed_at_once_though_its_child_lives(cluster):
    far = Puppet(cluster._start, in_network, cluster.hosts[1], MEMMAP_RPC_KEY="secret")
    puppets = [cluster.puppet(0), cluster.puppet(1), far]
    for puppet in [each.begin(join, URL, rank) for rank, each in enumerate(puppets)]:
        puppet.result()
    try:
        puppets[0].do(lose_a_worker_with_a_child)
    finally:
        os.killpg(far.process.pid, signal.SIGKILL)


def test_tensors_on_an_accelerator_cross_too(cluster):
    puppets = [cluster.puppet(rank) for rank in range(3)]
    all_do(puppets, test_devices.with_devices)
    for puppet in [each.begin(join, URL, rank) for rank, each in enumerate(puppets)]:
        puppet.result()
    puppets[0].do(test_devices.check_copies, FAR)


def test_batched_function_serves_another_host(cluster):
    first, *_others = cluster.group()
    first.do(test_batched.check_rows, FAR)


async def tensor_at_the_gate(length):
    test_serving.large_reply(0)
    return torch.ones(length)


def test_stopped_caller_on_another_host_delays_only_itself(cluster):
    first, second, far = cluster.group()
    far.do(test_serving.request_replies, 0, tensor_at_the_gate, 2, 4 * MIB)
    [process] = psutil.Process(far.process.pid).children()
    suspend(process.pid)
    first.do(test_serving.open_gate)
    assert second.do(via_sync, 0, tensor_at_the_gate, 1) == 1
    os.kill(process.pid, signal.SIGCONT)
    assert far.do(test_serving.lengths_of_replies) == {4 * MIB}
