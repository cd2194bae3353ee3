"""Random programs of sends, views, keeps, writes, threads and forks, against a model of the rule.

Each program runs twice: over RPC, and in one process, where a call is a plain function call.
"""

import random
import threading
import warnings

import numpy as np
import pytest
import torch
from harness import CALLS, DEADLINE, in_forked_child, kept, rpc, via_sync, world

import memmap_rpc
from memmap_rpc._memory import moves

THRESHOLD = 4096
ROWS, WIDTH = 7, 3000  # The last row is left to a thread.
WORKERS = 3
PROGRAMS, STEPS = 12, 40

VIEWS = (
    lambda x: x[:-1],
    lambda x: x[:-1].t(),
    lambda x: x[1],
    lambda x: x[2:5],
    lambda x: x[:-1:2],
    lambda x: x[:-1, 1::3],
    lambda x: x[3, 100:110],
)
# No two of these have an element in common.
DISJOINT = (lambda x: x[0], lambda x: x[1:6, ::2], lambda x: x[1:3, 1::2], lambda x: x[4:6, 1::2])
WRITES = (
    lambda x, amount: x.add_(amount),
    lambda x, amount: x.data[..., :7].add_(amount),
    lambda x, amount: np.add(x.numpy()[-1:], amount, out=x.numpy()[-1:]),
)


def random_script(rng, depth=0):
    """What a callee does with its argument."""
    steps = []
    for _ in range(rng.choice((0, 0, 1, 1, 2, 3))):
        [kind] = rng.choices(("write", "keep", "forward"), (5, 1, depth < 2))
        if kind == "write":
            steps.append((kind, rng.randrange(len(WRITES)), rng.randrange(1, 100)))
        elif kind == "keep":
            steps.append((kind, rng.getrandbits(60)))
        else:
            steps.append((kind, rng.randrange(WORKERS), random_script(rng, depth + 1)))
    return steps


def perform(script, x):
    for kind, *details in script:
        if kind == "write":
            WRITES[details[0]](x, details[1])
        elif kind == "keep":
            kept[details[0]] = x
        else:
            via_sync(details[0], perform, details[1], x)


def add_to_kept(key, amount):
    kept[key] += amount


def kept_copy(key):
    return kept[key].clone()


class Model:
    def __init__(self):
        self.kept = {}  # By key: the worker, and the tensor.

    def call(self, to, script, x, way):
        """`way` is "shared", "lent" or "copied"."""
        x, keys = x.clone() if way == "copied" else x, []
        for kind, *details in script:
            if kind == "write":
                WRITES[details[0]](x, details[1])
            elif kind == "keep":
                keys.append(details[0])
            else:
                self.call(*details, x, way)
        own = x.clone() if way == "lent" else x
        self.kept.update((key, (to, own)) for key in keys)


class Program:
    def __init__(self, seed):
        self.rng, self.model = random.Random(seed), Model()
        numbers = torch.arange(ROWS * WIDTH).view(ROWS, WIDTH)
        makers = torch.clone, torch.clone, memmap_rpc.share, lambda x: torch.from_numpy(x.numpy())
        self.pairs = [(make(numbers.clone()), numbers.clone()) for make in makers]

    def step(self):
        acts = self.send, self.send_several, self.write, self.write_kept, self.thread, self.fork
        [act] = self.rng.choices(acts, (12, 3, 3, 3, 1, 0.3))
        act(*self.rng.choice(self.pairs))
        assert all(torch.equal(real, model) for real, model in self.pairs)

    def model_call(self, to, script, real, model):
        is_large = real.nbytes >= THRESHOLD
        way = "shared" if memmap_rpc.is_shared(real) else "lent" if is_large else "copied"
        self.model.call(to, script, model, way)

    def send(self, real, model):
        view, to = self.rng.choice(VIEWS), self.rng.randrange(WORKERS)
        script = random_script(self.rng)
        self.rng.choice(CALLS)(to, perform, script, view(real))
        self.model_call(to, script, view(real), view(model))

    def send_several(self, real, model):
        plans = [(view, self.rng.randrange(WORKERS), random_script(self.rng)) for view in DISJOINT]
        calls = [rpc.rpc_async(to, perform, (script, view(real))) for view, to, script in plans]
        torch.futures.wait_all(calls)
        for view, to, script in plans:
            self.model_call(to, script, view(real), view(model))

    def write(self, real, model):
        view, amount = self.rng.choice(VIEWS), self.rng.randrange(100)
        view(real).add_(amount)
        view(model).add_(amount)

    def write_kept(self, *_):
        if self.model.kept:
            key, (worker, model) = self.rng.choice(list(self.model.kept.items()))
            via_sync(worker, add_to_kept, key, 1000)
            model += 1000

    def thread(self, real, model):
        stop, counts = threading.Event(), []

        def keep_adding():
            while not stop.wait(0.0002):
                counts.append(real[-1].add_(1) is None)

        (thread := threading.Thread(target=keep_adding)).start()
        for _ in range(4):
            self.send(real, model)
        stop.set()
        thread.join(DEADLINE)
        model[-1] += len(counts)

    def fork(self, real, model):
        in_forked_child(lambda: real.add_(5))()
        model += 5 * memmap_rpc.is_shared(real)

    def check_kept(self):
        for key, (worker, model) in self.model.kept.items():
            assert torch.equal(via_sync(worker, kept_copy, key), model)


def prepare(may_move):
    warnings.filterwarnings("ignore", ".*wrote to an argument that was sent as a copy")
    moves.CAN_MOVE &= may_move


@pytest.mark.parametrize("may_move", [True, False])
@world(WORKERS, threshold=THRESHOLD)
def test_random_programs_agree_with_the_model(may_move):
    for worker in range(WORKERS):
        via_sync(worker, prepare, may_move)
    for seed in range(PROGRAMS):
        program = Program(seed)
        for _ in range(STEPS):
            program.step()
        program.check_kept()
