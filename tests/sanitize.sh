#!/usr/bin/env bash
# Builds a copy of the compiled core with AddressSanitizer, and runs the tests that exercise it most.
set -euo pipefail
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
git ls-files -z --cached --others --exclude-standard | xargs -0 cp --parents -t "$scratch"
cd "$scratch"

flags="-fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer -g"
CFLAGS="$flags -fwrapv" LDFLAGS=$flags "$PYTHON" setup.py --quiet build_ext --inplace

# Python's own allocator would hide an overrun of a small object. Torch throws C++ exceptions, whose
# library must be there when the sanitizer starts. Python frees little at exit, so leaks go unchecked.
export PYTHONMALLOC=malloc PYTHONPATH=$scratch
export ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1:log_path=$scratch/report
LD_PRELOAD="$(cc -print-file-name=libasan.so) $(cc -print-file-name=libstdc++.so)"
[ $# -gt 0 ] || set -- tests/test_{codec,fuzz,connections,runtime,refs,views,far,replay,replay_files,episodes,collectives}.py
status=0
LD_PRELOAD=$LD_PRELOAD "$PYTHON" -m pytest "$@" || status=$?
! grep -s -A40 ERROR report.* && exit $status
