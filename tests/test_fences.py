"""A processor may read before its own write is visible. The ring's fences must prevent that."""

import shutil
import subprocess
import sys
from pathlib import Path

from harness import DEADLINE, processes, succeed

TESTS = Path(__file__).parent


def race(folder):
    sys.path.insert(0, str(folder))
    import litmus

    seen, woken, missed = litmus.race(2)
    assert seen + woken > 0 and missed == 0, f"{missed} missed, {seen} seen, {woken} woken"


def test_reader_never_sleeps_through_an_urgent_record(tmp_path):
    shutil.copy(TESTS / "litmus.pyx", tmp_path)
    (tmp_path / "memmap_rpc").symlink_to(TESTS.parent / "memmap_rpc")
    build = [sys.executable, "-m", "Cython.Build.Cythonize", "--inplace", "litmus.pyx"]
    subprocess.run(build, cwd=tmp_path, check=True, timeout=DEADLINE)
    with processes() as start:
        succeed(start(race, tmp_path))
