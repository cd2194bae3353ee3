"""Actors that each wait for one action at a time, from `batched` and from TorchRL's server."""

import functools
import warnings

import torch
from tensordict import TensorDict
from tensordict.nn import TensorDictModule

import memmap_rpc
from memmap_rpc import rpc
from memmap_rpc._bench import serving, timing
from memmap_rpc._launch import launch

with warnings.catch_warnings():
    warnings.simplefilter("ignore")  # That its C++ extension was built for another torch.
    from torchrl.modules import inference_server as torchrl

OBSERVATIONS = {
    "vectors": lambda: torch.rand(64),
    "84x84x4 frames": lambda: torch.randint(256, (84, 84, 4), dtype=torch.uint8),
}
# MPTransport, the third that works between processes, pickles each request and is far slower.
TRANSPORTS = torchrl.ProcessSlotTransport, torchrl.SharedMemoryTransport


def policy(obs):
    """The network of `bench serve`. It sees 64 pixels of a frame, so it hides no transport."""
    if obs.dtype == torch.uint8:
        obs = obs[..., ::21, ::21, :].flatten(-3) / 255
    return serving.model()(obs)


@memmap_rpc.batched(max_size=64)
def act_in_batches(obs):
    return policy(obs)


def count_actions(act, obs, seconds):
    actions = [act(obs), *timing.repeat(functools.partial(act, obs), seconds)]
    if not torch.allclose(torch.stack(actions), policy(obs), atol=1e-4):
        raise timing.WrongResultError("An actor got another's action.")
    return len(actions) - 1


def our_worker(rank, kind, together, seconds):
    obs = OBSERVATIONS[kind]()
    policy(obs)
    if rank == 0:
        return 0
    together.wait(60)
    return count_actions(lambda obs: rpc.rpc_sync(0, act_in_batches, (obs,)), obs, seconds)


def their_actor(report, rank, clients, kind, together, seconds):
    torch.set_num_threads(1)
    policy(obs := OBSERVATIONS[kind]())
    request, client = TensorDict(obs=obs), clients[rank]  # Made once, which favours TorchRL.
    together.wait(60)
    report(count_actions(lambda _: client(request)["action"], obs, seconds))


def ours(actors, *args):
    return sum(memmap_rpc.spawn(our_worker, 1 + actors, args, torch_rpc=False))


def theirs(transport_class, actors, kind, *args):
    request = TensorDict(obs=OBSERVATIONS[kind]())
    transport = transport_class(request, TensorDict(action=torch.zeros(8)), num_slots=actors)
    clients = [transport.client() for _ in range(actors)]
    module = TensorDictModule(policy, ["obs"], ["action"])
    with torchrl.InferenceServer(module, transport, collect_stats=False, policy_version_key=None):
        return sum(launch(their_actor, ["actor"] * actors, (clients, kind, *args), None))


def run(seconds):
    rows = []
    for kind in OBSERVATIONS:
        for actors in (4, 32):
            args = actors, kind, torch.multiprocessing.get_context("spawn").Barrier(actors), seconds
            work = f"{actors} actors, {kind}"
            rows.append(serving.row(work, "memmap_rpc", ours(*args), seconds))
            for transport in TRANSPORTS:
                calls = theirs(transport, *args)
                rows.append(serving.row(work, "TorchRL", calls, seconds, transport.__name__))
    return rows
