"""`memmap-rpc run`: an unmodified program, with the transport on in all its Python processes."""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import NoReturn

from memmap_rpc._cli import options

_UNSET = object()


def main(argv: list[str]) -> NoReturn:
    ours = options.Parser("run", "Run a Python program with the transport on, in its children too.")
    modes = "inplace", "copy", "reference"
    ours.option("mode", choices=modes, help="call enable() with this mode")
    ours.option(
        "threshold", type=_threshold, default=_UNSET, help="the same, with a size like 64K, or none"
    )
    ours.option(
        "replace_rpc", action="store_true", help="run torch.distributed.rpc's API on memmap_rpc.rpc"
    )
    ours.add_argument("script", help="the program; all that follows it is its own arguments")
    ours.usage = "%(prog)s [--mode MODE] [--threshold SIZE] [--replace-rpc] script.py [ARGS ...]"
    end = _position_of_script(argv) + 1
    given = ours.parse_args(argv[:end])
    if not os.path.exists(given.script):
        raise options.UsageError(f"cannot find the script {given.script!r}")
    settings = {"mode": given.mode}
    if given.threshold is not _UNSET:
        settings = {"mode": given.mode or "inplace", "threshold": given.threshold}
    search_path = [str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH")]
    environment = {
        **os.environ,
        "PYTHONPATH": os.pathsep.join(filter(None, search_path)),
        "MEMMAP_RPC_RUN_SETTINGS": json.dumps(settings),
        "MEMMAP_RPC_RUN_REPLACES": "1" * given.replace_rpc,
    }
    os.execve(sys.executable, [sys.executable, given.script, *argv[end:]], environment)


def _position_of_script(argv: list[str]) -> int:
    position = 0
    while position < len(argv) and argv[position].startswith("-"):
        if argv[position] == "--":
            return position + 1
        position += 1 if "=" in argv[position] or argv[position].startswith("--r") else 2
    return position


def _threshold(text: str) -> int | None:
    return None if text.lower() == "none" else options.size(text)
