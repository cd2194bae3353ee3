"""Ape-X DQN on CartPole: two actors and a learner around one ReplayBuffer and one Weights.

Needs gymnasium. Run it twice with the same --checkpoint and it resumes. With --kill-actor, one
actor is killed along the way, and training goes on.
"""

import argparse
import contextlib
import copy
import multiprocessing
import os
import random

import gymnasium
import numpy as np
import torch
from torch import nn

from memmap_rpc import ReplayBuffer, Weights
from memmap_rpc.errors import Stopped
from memmap_rpc.replay import NStep, Stack

EXPLORATION = (0.3, 0.05)  # One actor for each.
STEPS_AHEAD, DISCOUNT, BATCH = 3, 0.99, 128
EXAMPLE = {"state": np.zeros(4, np.float32), "action": 0, "reward": 0.0}
DERIVED = {
    "later": Stack("state", 1, ahead=STEPS_AHEAD),
    "target": NStep("reward", STEPS_AHEAD, gamma=DISCOUNT),
}


def network():
    return nn.Sequential(
        nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 2)
    )


@torch.no_grad()
def play(environment, model, exploration):
    """Yields each step of one episode, and how that step ended."""
    state, over = environment.reset()[0], False
    while not over:
        explore = random.random() < exploration
        action = random.randrange(2) if explore else int(model(torch.from_numpy(state)).argmax())
        after, reward, terminated, truncated, _ = environment.step(action)
        step = {"state": state, "action": action, "reward": reward}
        yield step, {"terminated": terminated, "truncated": truncated, "final": {"state": after}}
        state, over = after, terminated or truncated


def act(buffer, weights, exploration):
    torch.set_num_threads(1)
    environment, model, version = gymnasium.make("CartPole-v1"), network(), 0
    with contextlib.suppress(Stopped):
        writer = buffer.writer()
        while True:
            for step, ending in play(environment, model, exploration):
                writer.add(step, **ending)
                version = weights.pull(model, newer_than=version)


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


def main(checkpoint, goal, max_steps, kill_actor):
    torch.set_num_threads(1)
    model, first = network(), 0
    optimizer = torch.optim.Adam(model.parameters(), lr=2e-3)
    if checkpoint and os.path.exists(checkpoint):
        buffer = ReplayBuffer.load(checkpoint)
        model.load_state_dict(buffer.extra["model"])
        optimizer.load_state_dict(buffer.extra["optimizer"])
        first = buffer.extra["step"]
        print(f"Resumed at step {first}, with {len(buffer)} rows.")
    else:
        buffer = ReplayBuffer(
            50_000,
            EXAMPLE,
            derived=DERIVED,
            alpha=0.6,
            min_size=500,
            samples_per_insert=32,
            slack=4 * BATCH,
        )
    target, weights = copy.deepcopy(model), Weights(model)
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gymnasium", "memmap_rpc.replay"])
    actors = [context.Process(target=act, args=(buffer, weights, e)) for e in EXPLORATION]
    for actor in actors:
        actor.start()
    environment = gymnasium.make("CartPole-v1")
    try:
        for step in range(first + 1, first + max_steps + 1):
            learn(model, target, optimizer, buffer)
            if step % 10 == 0:
                weights.publish(model)
            if step % 50 == 0:
                target.load_state_dict(model.state_dict())
            if kill_actor and step == first + 200:
                actors[0].kill()
                print("Killed an actor.")
            if step % 250 == 0:
                score = np.mean([len(list(play(environment, model, 0))) for _ in range(5)])
                print(f"Step {step}: {len(buffer)} rows, mean return {score:.0f}", flush=True)
                if checkpoint:
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                    buffer.save(checkpoint, extra={**state, "step": step})
                if score >= goal:
                    print("Solved.")
                    break
    finally:
        buffer.stop()
        for actor in actors:
            actor.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoint", help="a file to resume from and save to")
    parser.add_argument("--goal", type=float, default=475, help="stop at this mean return, of 500")
    parser.add_argument("--max-steps", type=int, default=20_000)
    parser.add_argument("--kill-actor", action="store_true")
    main(**vars(parser.parse_args()))
