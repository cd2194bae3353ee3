"""Values come back as they went in, whether by tags or by the pickler."""

import collections
import concurrent.futures
import importlib
import sys
import threading
import time

import pytest
import torch
from harness import DEADLINE, eventually, identity
from hypothesis import given
from hypothesis import strategies as st

from memmap_rpc._codec import Delivery, Policy, decode, encode, pack

atoms = st.none() | st.booleans() | st.integers() | st.floats() | st.binary(max_size=300)
atoms |= st.text(st.characters(), max_size=5) | st.sampled_from([len, int, identity, "\ud800"])
values = st.recursive(
    atoms,
    lambda inner: (
        st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text() | st.none(), inner)
    ),
)


def through(value):
    return Delivery(pack(encode(value), Policy()).body).load()


def is_pickled(value):
    return encode(value).payload[0] == 0x80


@given(values)
def test_value_comes_back_with_its_exact_types(value):
    assert repr(through(value)) == repr(value)


class Name(str):
    pass


def test_only_common_types_skip_the_pickler():
    common = [None, True, -(2**63), 0.5, "é", b"\0", (), {1: [len, Name]}, torch.ones(1)]
    assert not is_pickled(common)
    for value in (2**63, Name("a"), collections.OrderedDict(), {1}, bytearray(1), [].append):
        assert is_pickled([value]) and type(through([value])[0]) is type(value)


def test_whatever_appears_twice_arrives_as_one_object():
    for make in (list, dict, lambda: ([],), lambda: bytes(1000), lambda: torch.ones(1)):
        first, [second] = through([item := make(), [item]])
        assert first is second
        pair = [make()] * 2  # Nothing else refers to this one.
        first, second = through(pair)
        assert first is second
    cycle = []
    cycle.append(cycle)
    assert (back := through(cycle))[0] is back


def test_deep_nesting_is_left_to_the_pickler():
    value = []
    for _ in range(200):
        value = [value]
        assert through(value) == value


def rebound():
    return "old"


def test_name_that_was_rebound_resolves_anew(monkeypatch):
    old, body = rebound, pack(encode(rebound), Policy()).body
    assert Delivery(body).load() is old
    monkeypatch.setitem(globals(), "rebound", identity)
    assert Delivery(body).load() is identity
    with pytest.raises(Exception, match="not the same object"):
        encode(old)
    monkeypatch.delitem(globals(), "rebound")
    with pytest.raises(AttributeError, match="Can't get attribute 'rebound'"):
        Delivery(body).load()


def test_function_is_not_run_while_its_module_is_half_imported(tmp_path, monkeypatch):
    source = "import time\ndef late(): return LATE\ntime.sleep(0.3)\nLATE = 1\n"
    (tmp_path / "slow_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    body = pack(encode(__import__("slow_module").late), Policy()).body
    del sys.modules["slow_module"]
    importer = threading.Thread(target=__import__, args=("slow_module",))
    importer.start()
    time.sleep(0.1)
    assert Delivery(body).load()() == 1
    importer.join(DEADLINE)


def test_function_arrives_while_another_thread_imports_its_package(tmp_path, monkeypatch):
    (package := tmp_path / "slow_package").mkdir()
    (package / "__init__.py").write_text("import time; time.sleep(0.3); from .part import work")
    (package / "part.py").write_text("from slow_package import other\ndef work(): pass")
    (package / "other.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    payload = encode(importlib.import_module("slow_package").work).payload
    for name in ("slow_package", "slow_package.part", "slow_package.other"):
        del sys.modules[name]
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        importing = thread.submit(importlib.import_module, "slow_package")
        eventually(lambda: "slow_package" in sys.modules)
        assert decode(payload) is importing.result(DEADLINE).work
