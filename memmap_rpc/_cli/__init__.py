"""The `memmap-rpc` command. It imports torch only once the arguments are known to be good."""

from __future__ import annotations

import argparse
import importlib
import sys
from collections.abc import Sequence

from memmap_rpc import __version__
from memmap_rpc._cli.options import UsageError
from memmap_rpc.errors import MemmapRpcError

_COMMANDS = {
    "bench": "compare memmap_rpc with stock RPC on this machine",
    "doctor": "check that this machine has what memmap_rpc relies on",
    "run": "run an unmodified Python program with the transport on",
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = list(sys.argv[1:] if argv is None else argv)
    if not argv or argv[0] not in _COMMANDS:
        return _overview(argv)
    try:
        status: int = importlib.import_module(f"{__name__}.{argv[0]}").main(argv[1:])
    except (UsageError, MemmapRpcError, TimeoutError) as error:
        print(f"memmap-rpc {argv[0]}: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        return 130
    return status


def _overview(argv: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="memmap-rpc",
        usage="%(prog)s COMMAND [--help] ...",
        description="commands:\n" + "\n".join(f"  {k:8}{v}" for k, v in _COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {__version__}")
    if argv and argv[0] not in ("-h", "--help", "--version"):
        choices = ", ".join(_COMMANDS)
        print(f"memmap-rpc: {argv[0]!r} is not a command. Choose {choices}.", file=sys.stderr)
        return 2
    parser.parse_args(argv[:1] or ["--help"])
    return 0
