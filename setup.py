"""Builds the compiled core. Everything else about the package is in setup.cfg."""

import os
import sys
import sysconfig
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

NO_COMPILER = """Building memmap_rpc's core needs a C compiler and Python's headers.
  Debian, Ubuntu:  apt install gcc python3-dev
  Fedora, RHEL:    dnf install gcc python3-devel
  conda:           conda install -c conda-forge c-compiler
A trial compilation said: """


class Build(build_ext):
    def build_extensions(self):
        self.check_compiler()  # First, because Cython takes half a minute.
        directives = {"language_level": 3, "auto_pickle": False}
        for extension in self.extensions:
            [in_c] = cythonize(extension, build_dir="build", compiler_directives=directives)
            vars(extension).update(vars(in_c))
        self.parallel = self.parallel or min(os.cpu_count() or 1, 8)
        super().build_extensions()

    def check_compiler(self):
        with tempfile.TemporaryDirectory() as folder:
            trial = Path(folder, "trial.c")
            trial.write_text("#include <Python.h>\n#include <stdatomic.h>\n")
            try:
                self.compiler.compile([str(trial)], folder, None, [sysconfig.get_path("include")])
            except (CCompilerError, ExecError, OSError) as error:
                raise PlatformError(f"{NO_COMPILER}{error}") from None


if sys.platform != "linux" or sys.maxsize < 2**32:
    sys.exit(
        f"memmap_rpc needs 64-bit Linux, for memfd and open-file locks; this is {sys.platform}."
    )

# CFLAGS come before these, and would otherwise replace Python's own level of optimization.
flags = ["-O2"] if "-fsanitize" in os.environ.get("CFLAGS", "") else ["-O2", "-g0"]
setup(
    cmdclass={"build_ext": Build},
    ext_modules=[
        Extension(".".join(path.with_suffix("").parts), [str(path)], extra_compile_args=flags)
        for path in sorted(Path("memmap_rpc").rglob("*.pyx"))
    ],
)
