"""The memmap-rpc command and the examples."""

import csv
import json
import os
import re
import sys

import pytest
from harness import (
    DEADLINE,
    EXAMPLES,
    LOOPBACK,
    QUICK_START,
    forked,
    free_port,
    moving,
    processes,
    python,
    succeed,
)
from startup.warm_server import fork_from_the_warm_server

from memmap_rpc._bench import replay, report, timing
from memmap_rpc._bench.plan import Plan, Row, ranked
from memmap_rpc._cli import bench, doctor, main
from memmap_rpc._memory import libc


@pytest.mark.parametrize("flags", [[], pytest.param(["--plain"], marks=moving)])
def test_reference_program(flags):
    done = forked(EXAMPLES / "inplace.py", *flags)
    assert done.stdout.count("100 calls") == 2 and done.stderr == ""


@pytest.mark.timeout(5 * DEADLINE)  # It trains while other tests compete for the cores.
def test_many_actors_learn_and_resume_while_they_are_killed(tmp_path):
    command = [EXAMPLES / "many_actors.py", "--checkpoint", tmp_path / "saved"]
    # Random play gets a return of 22.
    done = forked(*command, "--kill-actors", "--goal=150", timeout=3 * DEADLINE)
    first = done.stdout
    assert first.endswith("Solved.\n")
    assert "worker2 was killed by SIGKILL.\nRestarting it." in done.stderr
    step = first.splitlines()[-2].split()[1].rstrip(":")
    assert forked(*command, "--max-steps", 20).stdout.startswith(f"Resumed at step {step},")


def test_help_does_not_import_torch():
    program = """
import contextlib, sys
from memmap_rpc._cli import main
for argv in (["--help"], ["bench", "--help"], ["run", "--help"], ["doctor", "--help"]):
    with contextlib.suppress(SystemExit):
        main(argv)
assert "torch" not in sys.modules
"""
    assert "--world_size" in python("-c", program)


def test_bench_measures_every_contender_and_writes_each_format(tmp_path, capfd):
    files = {kind: tmp_path / f"out.{kind}" for kind in ("json", "csv", "png")}
    argv = ["bench", "--sizes", "4K,1M", "--seconds", "0.001", "--world-size", "3"]
    argv += ["--json", files["json"], "--csv", files["csv"], "--plot", files["png"]]
    assert main(list(map(str, argv))) == 0
    rows = json.loads(files["json"].read_text())["results"]
    assert {row["case"] for row in rows} == {"call", "inplace", "send", "echo"}
    assert len({row["contender"] for row in rows}) == 5
    assert all(0 < row["median"] <= row["p99"] for row in rows)
    assert len(list(csv.DictReader(files["csv"].read_text().splitlines()))) == len(rows)
    assert files["png"].read_bytes().startswith(b"\x89PNG")
    out = capfd.readouterr().out
    assert "speed-up" in out and "cores" in out and "torch 2." in out


def test_bare_bench_is_a_short_table_that_starts_with_the_reference_program(capfd):
    assert main(["bench"]) == 0
    lines = capfd.readouterr().out.splitlines()
    rows = [line for line in lines if re.search(r"\d [mu]?s .*\dx", line)]
    assert len(lines) < 15 and "Reference program" in rows[0] and "Empty rpc_sync" in rows[-1]


def one_rank(argv):
    fork_from_the_warm_server()
    sys.exit(main(argv))


def test_bench_ranks_can_be_started_apart(capfd):
    argv = ["bench", "inplace", "--sizes=2M", "--tensortype=tensor", f"--port={free_port()}"]
    with processes() as start:
        succeed(*(start(one_rank, [*argv, f"--rank={rank}"]) for rank in (1, 0)))


def test_wrong_result_stops_a_measurement():
    with pytest.raises(timing.WrongResultError, match="Step 3 gave 0, not 3"):
        timing.measure(timing.Step(lambda n, _: n % 3, lambda n: n), 1)


def test_losses_show_plainly_against_the_faster_baseline(capsys):
    def row(contender, median):
        return Row("send", "fresh", 256, contender, median, median, median, 3)

    report.print_table(report.machine(), ranked([row("a", 4e-3), row("a", 1e-3), row("b", 2e-3)]))
    assert "loss 0.50x" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "sizes"),
    [
        ("4K,1M,64M", (4096, 1 << 20, 64 << 20)),
        ("256, 1.5 kib; 2 MB", (256, 1536, 2_000_000)),
        ("4k 256B 1MiB,", (4096, 256, 1 << 20)),
    ],
)
def test_sizes_as_people_type_them(text, sizes):
    assert bench.parse(["--sizes", text])[0].sizes == sizes


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_options_come_from_a_file_then_variables_then_flags(encoding, tmp_path, monkeypatch):
    lines = ["# réglages", "[bench]", 'Sizes = "4K, 1M"', "world-size: 3  # all", "cases = echo"]
    (tmp_path / "b.cfg").write_bytes("\r\n".join([*lines, "seconds=2", "json"]).encode(encoding))
    argv = ["--config", str(tmp_path / "b.cfg")]
    plan, given = bench.parse(argv)
    assert plan == Plan(("echo",), (4096, 1 << 20), "memmap", 3, 2) and given.json == "-"
    monkeypatch.setenv("MEMMAP_RPC_WORLD_SIZE", "4")
    assert bench.parse(argv)[0].world_size == 4
    for flag in ("--world_size", "--world-size"):
        plan = bench.parse(["send", *argv, flag, "5"])[0]
        assert (plan.cases, plan.world_size) == (("send",), 5)


@pytest.mark.parametrize(
    ("argv", "named"),
    [
        (["benhc"], "benhc"),
        (["bench", "sned"], "sned"),
        (["bench", "--sizes", "4Q"], "4Q"),
        (["bench", "--sizes", "4,096"], "096"),
        (["bench", "--sizes", "0"], "'0'"),
        (["bench", "--sizes", "900T"], "too much"),
        (["bench", "--world_size", "1"], "'1'"),
        (["bench", "--rank", "2"], "--rank 2"),
        (["bench", "--tensortype", "numpy"], "numpy"),
        (["bench", "--seconds", "nan"], "nan"),
        (["bench", "--json", "send"], "send"),
        (["bench", "--json", "--csv"], "both"),
        (["bench", "--plot", "/no/such/folder/a.png"], "/no/such/folder"),
        (["bench", "--config", "missing.cfg"], "missing.cfg"),
        (["run", "--threshold", "big", "x.py"], "big"),
        (["run", "missing.py"], "missing.py"),
    ],
)
def test_bad_value_gets_one_line_and_exit_code_2(argv, named, capsys):
    assert main(argv) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert named in line


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("sises = 4K", "line 1: 'sises' is not an option"),
        ('{\n"sizes": "4K"\n}', "name = value"),
        ("sizes = 4K".encode("utf-16-le").decode(), "in UTF-8"),
        ("sizes =", "line 1: sizes has no value"),
        ("sizes", "line 1: sizes has no value"),
        ("sizes = 4K\nsizes = 8K", "line 2: sizes is set twice"),
        ("= 3", "name = value"),
    ],
)
def test_bad_config_line_is_refused(text, named, tmp_path, capsys):
    (tmp_path / "b.cfg").write_text(text)
    assert main(["bench", "--config", str(tmp_path / "b.cfg")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "b.cfg" in line and named in line and line.isprintable()


def test_config_in_the_home_folder_with_an_editors_quotes(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "b.cfg").write_text("tensortype = \u201ctensor\u201d", "utf-8")
    assert bench.parse(["--config=~/b.cfg"])[0].tensortype == "tensor"


@pytest.mark.parametrize("encoding", ["utf-16", "cp1252"])
def test_config_in_another_encoding_gets_its_cause_and_its_cure(encoding, tmp_path, capsys):
    (tmp_path / "b.cfg").write_text("# réglages\nsizes = 4K", encoding)
    assert main(["bench", "--config", str(tmp_path / "b.cfg")]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert "b.cfg" in line and "Save it as UTF-8" in line


def test_doctor_passes_here(capsys):
    assert main(["doctor"]) == 0
    assert "ok    round trip" in capsys.readouterr().out


def test_doctor_says_what_to_do_about_a_failure(capsys, monkeypatch):
    def refuse(*args):
        raise PermissionError("Operation not permitted")

    monkeypatch.setattr(libc, "memfd", refuse)
    monkeypatch.setattr(doctor, "PROBES", doctor.PROBES[:2])
    assert main(["doctor"]) == 1
    assert "FAIL  memfd: Operation not permitted\n      This needs" in capsys.readouterr().out


UNMODIFIED = """
import subprocess, sys

if sys.argv[1] == "--mode":
    subprocess.run([sys.executable, __file__, "child", sys.argv[2]], check=True)
else:
    import sitecustomize, torch
    from torch.distributed.rpc import TensorPipeRpcBackendOptions, init_rpc, rpc_sync, shutdown

    options = TensorPipeRpcBackendOptions(init_method=f"file://{sys.argv[2]}", _transports=["uv"])
    init_rpc("only", rank=0, world_size=1, rpc_backend_options=options)
    small, large = torch.zeros(2), torch.zeros(1 << 18)
    for tensor in (small, large):
        rpc_sync("only", torch.Tensor.add_, (tensor, 1))
    print(small[0].item(), large[0].item(), "memmap_rpc" in sys.modules, sitecustomize.OWNER)
    shutdown()
"""


@pytest.mark.parametrize(
    ("flags", "values"),
    [
        (["--threshold", "8"], "1.0 1.0"),
        (["--mode", "inplace"], "0.0 1.0"),
        ([], "0.0 0.0"),
        (["--replace-rpc"], "0.0 0.0"),
    ],
)
def test_run_reaches_the_children_of_an_unmodified_program(tmp_path, flags, values):
    (tmp_path / "program.py").write_text(UNMODIFIED)
    (tmp_path / "sitecustomize.py").write_text(QUICK_START.read_text() + "OWNER = 'the user'")
    command = ["-m", "memmap_rpc", "run", *flags, tmp_path / "program.py"]
    environment = {**os.environ, **LOOPBACK, "PYTHONPATH": str(tmp_path)}
    printed = python(*command, "--mode", tmp_path / "meet", env=environment)
    assert printed == f"{values} True the user\n"


def test_bench_measures_the_upper_layers(tmp_path, monkeypatch):
    monkeypatch.setattr(replay, "FRAME_CAPACITY", 1000)
    cases = ["train", "parallel", "replay", "weights", "collectives", "ddp"]
    options = ["--sizes=1M", "--capacity=100000", "--seconds=0.003", f"--json={tmp_path / 'out'}"]
    assert main(["bench", *cases, *options, f"--plot={tmp_path / 'out.png'}"]) == 0
    rows = json.loads((tmp_path / "out").read_text())["results"]
    assert list(dict.fromkeys(row["case"].split()[0] for row in rows)) == cases
    assert all(row["median"] > 0 for row in rows)


def test_bench_measures_a_server_under_load(tmp_path):
    assert main(["bench", "serve", "--seconds=0.003", f"--json={tmp_path / 'out'}"]) == 0
    rows = json.loads((tmp_path / "out").read_text())["results"]
    assert len(rows) == 9 and all(row["median"] > 0 for row in rows)
