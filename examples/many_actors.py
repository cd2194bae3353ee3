"""DQN on CartPole with many actors, one server that acts for them in batches, and one learner.

Each actor steps a vector env, asks the server for its actions, and writes to one ReplayBuffer. The
server gets the learner's newest model through Weights. With --kill-actors, an actor is killed every
few hundred steps, and `spawn` starts it again. With the same --checkpoint, a second run resumes.
This needs gymnasium.
"""

import argparse
import contextlib
import copy
import os
import signal
import time

import gymnasium
import numpy as np
import torch
from torch import nn

import memmap_rpc
from memmap_rpc import ReplayBuffer, Weights, rpc
from memmap_rpc.errors import Stopped
from memmap_rpc.replay import NStep, Stack

LEARNER, SERVER, FIRST_ACTOR = 0, 1, 2
ENVS_PER_ACTOR, STEPS_AHEAD, DISCOUNT, BATCH, RESTARTS = 4, 3, 0.99, 128, 100
EXAMPLE = {"state": np.zeros(4, np.float32), "action": 0, "reward": 0.0}
DERIVED = {
    "later": Stack("state", 1, ahead=STEPS_AHEAD),
    "target": NStep("reward", STEPS_AHEAD, gamma=DISCOUNT),
}


def network():
    return nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )


class Policy:
    def __init__(self, weights):
        self.model, self.weights, self.version = network(), weights, 0

    @memmap_rpc.batched(stack=False)
    @torch.no_grad()
    def act(self, states):
        self.version = self.weights.pull(self.model, newer_than=self.version)
        return self.model(torch.from_numpy(states)).argmax(1).numpy()


served = {}


def policy_for(weights):
    """Runs in the server. All actors get the same object, and so are in the same batches."""
    return served.setdefault("policy", rpc.RRef(Policy(weights)))


def play(buffer, weights, exploration):
    policy = rpc.rpc_sync(SERVER, policy_for, (weights,)).rpc_sync()
    envs = gymnasium.make_vec("CartPole-v1", ENVS_PER_ACTOR, vectorization_mode="sync")
    writer, states = buffer.writer(envs), envs.reset()[0]
    while True:
        explores = np.random.random(ENVS_PER_ACTOR) < exploration
        actions = np.where(explores, envs.action_space.sample(), policy.act(states))
        after, rewards, terminated, truncated, _ = envs.step(actions)
        step = {"state": states, "action": actions, "reward": rewards}
        writer.add(step, terminated=terminated, truncated=truncated, final={"state": after})
        states = after


@torch.no_grad()
def evaluate(model):
    """The return of one episode without exploration."""
    env, steps, is_over = gymnasium.make("CartPole-v1"), 0, False
    state = env.reset()[0]
    while not is_over:
        state, _, *endings, _ = env.step(int(model(torch.from_numpy(state)).argmax()))
        steps, is_over = steps + 1, any(endings)
    return steps


def learn(model, target, optimizer, buffer):
    rows, keys, importance = buffer.sample(BATCH, timeout=120)
    with torch.no_grad():
        later = rows["later"][:, 0]  # A stack of one state.
        value = target(later).gather(1, model(later).argmax(1, keepdim=True))[:, 0]
        goal = rows["target"]["return"] + rows["target"]["discount"] * value
    taken = model(rows["state"]).gather(1, rows["action"][:, None])[:, 0]
    optimizer.zero_grad()
    (importance * nn.functional.huber_loss(taken, goal, reduction="none")).mean().backward()
    optimizer.step()
    buffer.update_priority(keys, (taken - goal).abs())


def train(buffer, weights, saved, options):
    model, first, start = network(), saved.get("step", 0), time.monotonic()
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    weights.pull(model)
    if saved:
        optimizer.load_state_dict(saved["optimizer"])
    target, known = copy.deepcopy(model), buffer.stats().inserted
    for step in range(first + 1, first + options.max_steps + 1):
        learn(model, target, optimizer, buffer)
        if step % 10 == 0:
            weights.publish(model)
        if step % 50 == 0:
            target.load_state_dict(model.state_dict())
        if options.kill_actors and step % 250 == 200:
            actor = rpc.wait_for_worker(FIRST_ACTOR + step // 250 % options.actors)
            os.kill(rpc.rpc_sync(actor, os.getpid), signal.SIGKILL)
        if step % 250 == 0:
            score = np.mean([evaluate(model) for _ in range(5)])
            rate = (buffer.stats().inserted - known) / (time.monotonic() - start)
            print(f"Step {step}: {rate:,.0f} env steps a second, return {score:.0f}", flush=True)
            if options.checkpoint:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                buffer.save(options.checkpoint, extra={**state, "step": step})
            if score >= options.goal:
                print("Solved.")
                return


def work(rank, buffer, weights, saved, options):
    if rank == LEARNER:
        train(buffer, weights, saved, options)
        buffer.stop()
    elif rank >= FIRST_ACTOR:
        with contextlib.suppress(Stopped):
            play(buffer, weights, exploration=0.3 / (1 + rank - FIRST_ACTOR) ** 2)


def main(options):
    model = network()
    if options.checkpoint and os.path.exists(options.checkpoint):
        buffer = ReplayBuffer.load(options.checkpoint)
        model.load_state_dict(buffer.extra["model"])
        print(f"Resumed at step {buffer.extra['step']}, with {len(buffer)} rows.", flush=True)
    else:
        limit = {"min_size": 500, "samples_per_insert": 32, "slack": 4 * BATCH}
        buffer = ReplayBuffer(50_000, EXAMPLE, derived=DERIVED, alpha=0.6, **limit)
    args = buffer, Weights(model), buffer.extra or {}, options
    memmap_rpc.spawn(work, FIRST_ACTOR + options.actors, args, torch_rpc=False, restarts=RESTARTS)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--checkpoint", help="a file to resume from and save to")
    parser.add_argument("--goal", type=float, default=475, help="stop at this mean return, of 500")
    parser.add_argument("--max-steps", type=int, default=20_000)
    parser.add_argument("--kill-actors", action="store_true")
    main(parser.parse_args())
