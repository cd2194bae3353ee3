"""Reading options as people type them: on the command line, in variables and in a config file."""

from __future__ import annotations

import argparse
import io
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any, NoReturn, TextIO

import configargparse

_MAX_CONFIG_LENGTH = 1 << 20
_SIZE = re.compile(r"((?:0|[1-9]\d*)(?:\.\d+)?|\.\d+)\s*(?:([kmgt])(i?b?)|b|bytes?)?", re.I)
_QUOTES = "\"'\u201c\u201d\u2018\u2019"


class UsageError(Exception):
    """A bad option. The message is one line that names it."""


class Parser(configargparse.ArgumentParser):
    def __init__(self, command: str, description: str, **options: Any) -> None:
        self._config_file = _ConfigFile()
        super().__init__(
            prog=f"memmap-rpc {command}",
            description=description,
            allow_abbrev=False,
            add_config_file_help=False,
            config_file_parser_class=self._config_file,
            config_file_open_func=_open_text,
            **options,
        )

    def option(self, name: str, **settings: Any) -> None:
        """Add --name, also spelled with dashes, and its MEMMAP_RPC_* variable."""
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        self.add_argument(*spellings, env_var=f"MEMMAP_RPC_{name.upper()}", **settings)
        self._config_file.needs_value[name] = "const" not in settings

    def error(self, message: str) -> NoReturn:
        raise UsageError(" ".join(message.split()))


def size(text: str) -> int:
    """Bytes, from "256", "4K", "1.5 MiB" or "400MB". K is 1024 bytes, as is KiB; KB is 1000."""
    if not (match := _SIZE.fullmatch(text.strip())):
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is not a size such as 256, 4K or 64M")
    number, prefix, suffix = match.groups()
    if prefix is None and not number.isdecimal():
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is not a whole number of bytes")
    base = 1000 if (suffix or "").lower() == "b" else 1024
    power: int = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return round(Fraction(number[:30]) * int(base**power))


def words(text: str) -> list[str]:
    """The items of a list. A space separates items, except between a number and its unit."""
    text = re.sub(r"(?<=\d)\s+(?=[a-zA-Z])", "", text.strip().strip("[]()"))
    return [word.strip(_QUOTES) for word in re.split(r"[,;\s]+", text) if word]


def number(kind: Callable[[str], float], low: float, high: float) -> Callable[[str], float]:
    def convert(text: str) -> float:
        try:
            if low <= (value := kind(text)) <= high:
                return value
        except ValueError:
            pass
        what = "whole number" if kind is int else "number"
        raise argparse.ArgumentTypeError(f"{text!r} is not a {what} from {low:g} to {high:g}")

    return convert


class _ConfigFile(configargparse.DefaultConfigFileParser):
    def __init__(self) -> None:
        self.needs_value = {"config": True}  # By the name of each option.

    def parse(self, stream: TextIO) -> dict[str, str]:
        """Line by line, so that an error can name its line."""
        settings: dict[str, str] = {}
        for line_number, line in enumerate(stream, 1):
            where = f"{stream.name}, line {line_number}"
            try:
                found = super().parse([line])
            except configargparse.ConfigFileParserException:
                raise UsageError(f"{where}: {line.strip()!r} is not name = value") from None
            for key, given in found.items():
                name = key.lower().lstrip("-").replace("-", "_")
                if name not in self.needs_value:
                    raise UsageError(
                        f"{where}: {key!r} is not an option. Write lines of name = value in "
                        f"UTF-8, with names from {', '.join(self.needs_value)}."
                    )
                value = ",".join(map(str, given)) if isinstance(given, list) else given
                is_bare = line.strip() == key and self.needs_value[name]
                value = "" if is_bare else value.strip(_QUOTES)
                if not value or settings.setdefault(name, value) != value:
                    problem = "is set twice" if value else "has no value"
                    raise UsageError(f"{where}: {name} {problem}")
        return settings


def _open_text(path: str, mode: str = "r") -> TextIO:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_CONFIG_LENGTH + 1)
    except UnicodeDecodeError:
        raise UsageError("it is not UTF-8 text. Save it as UTF-8.") from None
    if len(text) > _MAX_CONFIG_LENGTH:
        raise UsageError("it has over a million characters. Name a file of name = value lines.")
    stream = io.StringIO(text)
    stream.name = path
    return stream
