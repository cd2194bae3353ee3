"""The adapter, beside TorchRL's buffer on its own storage."""

import concurrent.futures
import operator
import threading

import pytest
import torch
from harness import DEADLINE, eventually, in_forked_child
from tensordict import TensorDict

import memmap_rpc
from memmap_rpc import ReplayBuffer
from memmap_rpc.replay import Text

pytestmark = pytest.mark.filterwarnings("ignore")  # TorchRL warns as it is imported.


def write_through_torchrl(adapter, first):
    for start in range(first, first + 50, 5):
        adapter.extend(TensorDict(n=torch.arange(start, start + 5), batch_size=[5]))


def test_torchrl_adapter_shares_rows_keys_and_priorities():
    from torchrl.data import TensorDictReplayBuffer
    from torchrl.envs.transforms import RenameTransform

    buffer = ReplayBuffer(120, TensorDict(n=torch.tensor(0)), alpha=1, eps=0)
    adapter = buffer.as_torchrl(batch_size=64)
    for wait in [in_forked_child(lambda f=f: write_through_torchrl(adapter, f)) for f in (0, 50)]:
        wait()
    assert (
        isinstance(adapter, TensorDictReplayBuffer) and len(adapter) == adapter.write_count == 100
    )
    everything = adapter[:]
    assert sorted(everything["n"].tolist()) == list(range(100)) and adapter[-1]["index"] == 99
    everything["td_error"] = (everything["n"] < 2) * (everything["n"] + 1.0)
    adapter.update_tensordict_priority(everything)
    for sample in (adapter.sample(), next(iter(adapter))):
        assert torch.equal(everything[sample["index"]]["n"], sample["n"]) and len(sample) == 64
        assert torch.allclose(sample["priority_weight"], (sample["n"] + 1.0) ** -0.4)
    assert set(buffer.sample(50).data["n"].tolist()) == {0, 1}
    assert adapter.add(TensorDict(n=torch.tensor(500), td_error=torch.tensor(1e9))) == 100
    renaming = buffer.as_torchrl(transform=RenameTransform(["n"], ["m"]))
    assert renaming.sample(3)["m"].tolist() == [500] * 3
    [(size, again)] = memmap_rpc.spawn(measure, 1, (adapter,), timeout=DEADLINE)
    assert size == len(again) == 101
    adapter.append_transform(RenameTransform(["n"], ["m"]))
    [(_, again)] = memmap_rpc.spawn(measure, 1, (adapter,), timeout=DEADLINE)
    buffer.extend({"n": torch.arange(60)}, priority=1e12)  # Past the seam.
    sample = again.sample()
    assert torch.equal(again[sample["index"]]["m"], sample["m"])
    with pytest.raises(NotImplementedError):
        adapter.set_sampler(None)


def measure(rank, adapter):
    return len(adapter), adapter


def rows(first, end):
    numbers = torch.arange(first, end)
    return TensorDict(n=numbers, next={"done": numbers[:, None] % 3 == 2}, batch_size=[end - first])


def adapter_of(capacity, **options):
    return ReplayBuffer(capacity, rows(0, 1)[0], **options).as_torchrl(batch_size=8)


def test_samples_repeat_after_set_rng_or_manual_seed():
    (adapter := adapter_of(1000)).extend(rows(0, 1000))
    for seed in (torch.manual_seed, lambda n: adapter.set_rng(torch.Generator().manual_seed(n))):
        draws = []
        for number in (1, 1, 2):
            seed(number)
            draws.append([adapter.sample()["n"].tolist() for _ in range(2)])
        assert draws[0] == draws[1] != draws[2] and draws[0][0] != draws[0][1]


CHANGES = {
    "set_": lambda it: it.set_("n", torch.zeros(5, dtype=torch.long)),
    "set_at_": lambda it: it.set_at_("n", torch.tensor(9), 0),
    "update_": lambda it: it.update_(rows(5, 10)),
    "write_all": lambda it: it.write_all(rows(5, 10)),
    "update_if_present": lambda it: it.update_if_present(index=[0], generation=[0], patch={}),
    "submit_update_if_present": lambda it: it.submit_update_if_present(index=[0]),
    "empty": lambda it: it.empty(),
    "storage": lambda it: it.storage.set(0, rows(0, 1)[0]),
    "writer": lambda it: it.writer.add(rows(0, 1)[0]),
    "state_dict": lambda it: it.state_dict(),
}
NAMES = """as_remote dump dumps load loads save load_state_dict register_load_hook
    register_save_hook set_sampler set_storage set_writer"""
CHANGES |= {name: operator.methodcaller(name, None) for name in NAMES.split()}
SERVED = """add append_transform as_dataset batch_size beta can_sample client dim_extend export
    extend initialized insert_transform is_alive mark_update next query read_all_in_order sample
    sampler service_backend set_rng share shutdown start stats synchronize transform update_priority
    update_tensordict_priority wait_until_sampleable write_count"""


def test_every_public_method_is_served_or_refused():
    (adapter := adapter_of(9)).extend(rows(0, 5))
    public = {name for name in dir(type(adapter)) if name[0] != "_"}
    assert public == {*CHANGES, *SERVED.split()}
    for change in (*CHANGES.values(), lambda it: it.__setitem__("n", 0)):
        with pytest.raises(NotImplementedError, match="changes only by add"):
            change(adapter)
    assert adapter["n"].tolist() == list(range(5))


def test_reading_gives_what_torchrls_own_storage_gives():
    from torchrl.data import LazyTensorStorage, TensorDictReplayBuffer

    class Exporter:
        def to_external(self, dataset):
            return [int(row["n"]) for row in dataset]

    def read(it):
        empty = it.can_sample(), it.wait_until_sampleable(timeout=0.01), it.export(Exporter())
        with pytest.raises(TimeoutError):
            it.sample(wait=True, timeout=0.01)
        it.extend(rows(0, 7))
        it.extend(rows(7, 13))
        batches = [it.sample(wait=True), it.next(), *it.as_dataset(num_batches=2)]
        return (
            empty,
            [batch.shape for batch in batches],
            [it[index]["n"].tolist() for index in (3, -1, slice(2, 5), torch.tensor([[1, 2]]))],
            it.read_all_in_order()["n"].tolist(),
            [trajectory["n"].tolist() for trajectory in it.query()],
            it.export(Exporter()),
            (it.can_sample(), it.wait_until_sampleable(100), it.write_count, it.stats()),
        )

    own = TensorDictReplayBuffer(storage=LazyTensorStorage(9), batch_size=8)
    assert read(adapter_of(9)) == read(own)


def test_dataset_and_generator_travel():
    (adapter := adapter_of(1000)).extend(rows(0, 1000))
    adapter.set_rng(torch.Generator().manual_seed(0))
    [there] = memmap_rpc.spawn(draw, 1, (adapter.as_dataset(num_batches=2),), timeout=DEADLINE)
    assert there == draw(0, adapter.as_dataset(num_batches=2))


def draw(rank, dataset):
    return [batch["n"].tolist() for batch in dataset]


@pytest.mark.parametrize("ending", ["rows", "cancel", "shutdown"])
def test_waiting_sample_ends_with_another_process_rows_a_cancel_or_a_shutdown(ending):
    adapter, cancel = adapter_of(9, min_size=4), threading.Event()
    adapter.extend(rows(0, 3))
    with pytest.raises(TimeoutError, match="After 0.15 s.*min_size is 4"):
        adapter.sample(timeout=0.15)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        call = pool.submit(adapter.sample, wait=True, timeout=DEADLINE, cancel_event=cancel)
        eventually(call.running)
        if ending == "rows":
            in_forked_child(lambda: adapter.extend(rows(3, 5)))()
            assert len(call.result(DEADLINE)) == 8 and adapter.stats()["write_count"] == 5
        else:
            cancel.set() if ending == "cancel" else adapter.shutdown()
            assert isinstance(call.exception(DEADLINE), RuntimeError)


def test_mark_update_gives_rows_the_highest_priority():
    (adapter := adapter_of(9, alpha=1, eps=0)).extend(rows(0, 5))
    adapter.update_priority(torch.arange(5), torch.zeros(5))
    adapter.mark_update(torch.tensor([3]))
    assert adapter.sample()["n"].tolist() == [3] * 8


def test_text_is_a_stack_of_strings():
    adapter = ReplayBuffer(9, {"n": 0, "task": Text(9)}).as_torchrl()
    batch = TensorDict(n=torch.arange(2), batch_size=[2])
    batch["task"] = ["zero", "one"]
    adapter.extend(batch)
    sample = adapter.sample(20)
    assert [row["task"] for row in sample] == [["zero", "one"][n] for n in sample["n"]]
