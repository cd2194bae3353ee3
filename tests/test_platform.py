"""Pythons, kernels and machines that lack something."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from harness import DEADLINE, python

ROOT = Path(__file__).parent.parent

# The Python of conda-forge lacks some of these, and other builds may lack the rest.
BARE_PYTHON = """
import fcntl, os, re

for module in (os, fcntl):
    for name in dir(module):
        if re.match("memfd|MFD_|F_SEAL|F_..._SEALS|F_OFD|O_TMPFILE|posix_fall|eventfd|pidfd", name):
            delattr(module, name)

import memmap_rpc, torch
from torch.distributed import rpc


def main(rank, folder):
    tensor = memmap_rpc.zeros(2, path=f"{folder}/{rank}")
    rpc.remote(1 - rank, torch.Tensor.add_, (tensor, 1)).to_here()
    buffer = memmap_rpc.ReplayBuffer(9, {"n": 0}, path=f"{folder}/buffer{rank}")
    rpc.rpc_sync(1 - rank, memmap_rpc.ReplayBuffer.add, (buffer, {"n": 1}))
    buffer.save(f"{folder}/checkpoint{rank}")
    return hasattr(os, "memfd_create"), tensor.tolist(), len(buffer), memmap_rpc.zeros(1).item()


if __name__ == "__main__":
    import warm_server

    warm_server.fork_from_the_warm_server()
    print(memmap_rpc.spawn(main, 2, (os.path.dirname(__file__),))[0])
"""


def test_python_without_the_optional_parts_of_os_and_fcntl(tmp_path):
    (tmp_path / "program.py").write_text(BARE_PYTHON)
    assert python(tmp_path / "program.py") == "(False, [1.0, 1.0], 1, 0.0)\n"


# An older kernel under a profiler: a signal comes before any long reservation ends, and undoes it.
OLD_KERNEL = """
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
int posix_fallocate(int fd, off_t at, off_t size) {
    return size > 100000 ? EINTR : fallocate(fd, 0, at, size) ? errno : 0;
}
int posix_fallocate64(int fd, off64_t at, off64_t size) { return posix_fallocate(fd, at, size); }
"""


def test_memory_is_reserved_though_signals_undo_every_long_reservation(tmp_path):
    library = tmp_path / "old_kernel.so"
    compile_it = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(compile_it, input=OLD_KERNEL, text=True, check=True, timeout=DEADLINE)
    program = f"""
import memmap_rpc, os
pooled, named = memmap_rpc.empty(5 << 20), memmap_rpc.empty(5 << 20, path="{tmp_path}/data")
arena = memmap_rpc._memory.region_of(pooled).segment.fd
print([os.stat(file).st_blocks * 512 >> 20 for file in (arena, "{tmp_path}/data")])
"""
    assert python("-c", program, env={**os.environ, "LD_PRELOAD": str(library)}) == "[20, 20]\n"


def build(folder, prelude="", **variables):
    """What a failed build of a copy of the sources says."""
    shutil.copytree(
        ROOT / "memmap_rpc", folder / "memmap_rpc", ignore=shutil.ignore_patterns("*.so")
    )
    for name in ("setup.py", "setup.cfg", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    command = [sys.executable, "-c", f"{prelude}\nexec(open('setup.py').read())", "build_ext"]
    options = {"cwd": folder, "env": {**os.environ, **variables}, "timeout": DEADLINE}
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode
    return done.stderr


def test_build_without_a_compiler_says_what_to_install(tmp_path):
    assert "apt install gcc python3-dev" in build(tmp_path, CC="/no/such/compiler")


def test_build_on_another_platform_says_so(tmp_path):
    prelude = "import setuptools.command.build_ext, Cython.Build, sys; sys.platform = 'darwin'"
    assert "needs 64-bit Linux" in build(tmp_path, prelude)


DIGESTS = r"""
#include <stdlib.h>
#include "pages.h"

int main(void) {
    static char chunk[CHUNK + 1], copy[CHUNK];
    make_key();
    for (int round = 0; round < 100; round++) {
        for (int i = 0; i <= CHUNK; i++) chunk[i] = rand();
        Digest fast = digest_chunk(copy, chunk + 1, CHUNK);
        Digest plain = digest_portably(NULL, chunk + 1);
        if (memcmp(&fast, &plain, sizeof(fast)) || memcmp(copy, chunk + 1, CHUNK)) return 1;
#if defined(__x86_64__)
        if (__builtin_cpu_supports("avx2")) fast = digest_with_avx2(NULL, chunk + 1);
        if (memcmp(&fast, &plain, sizeof(fast))) return 1;
#endif
    }
}
"""


def test_hosts_with_different_processors_agree_on_digests(tmp_path):
    (tmp_path / "digests.c").write_text(DIGESTS)
    headers = f"-I{ROOT}/memmap_rpc/_memory"
    for command in (["cc", "-O2", "-pthread", headers, "digests.c"], ["./a.out"]):
        subprocess.run(command, cwd=tmp_path, check=True, timeout=DEADLINE)
