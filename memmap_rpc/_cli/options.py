"""Reading options as people type them: on the command line, in variables and in a config file."""

from __future__ import annotations

import argparse
import codecs
import io
import re
import unicodedata
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any, NoReturn, TextIO

import configargparse

_MAX_CONFIG_BYTES = 1 << 20
_SIZE = re.compile(r"((?:0|[1-9]\d*)(?:\.\d+)?|\.\d+)\s*(?:([kmgt])(i?b?)|b|bytes?)?", re.I)
_SETTING = re.compile(r"(?:--)?([\w-]+)\s*(?:[=:\s]\s*(.*))?")
_QUOTES = "\"'\u201c\u201d\u2018\u2019"


class UsageError(Exception):
    """A bad option. The message is one line that names it."""


class Parser(configargparse.ArgumentParser):
    def __init__(self, command: str, description: str, **options: Any) -> None:
        super().__init__(
            prog=f"memmap-rpc {command}",
            description=description,
            allow_abbrev=False,
            add_config_file_help=False,
            config_file_parser_class=_ConfigFile,
            config_file_open_func=_open_text,
            **options,
        )

    def option(self, name: str, **settings: Any) -> None:
        """Add --name, also spelled with dashes, and its MEMMAP_RPC_* variable."""
        spellings = dict.fromkeys([f"--{name}", f"--{name.replace('_', '-')}"])
        self.add_argument(*spellings, env_var=f"MEMMAP_RPC_{name.upper()}", **settings)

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


class _ConfigFile(configargparse.ConfigFileParser):
    """Lines of `name = value`. The stock parser guesses at lines that this one refuses."""

    def get_syntax_description(self) -> str:
        return ""

    def parse(self, stream: TextIO) -> dict[str, str]:
        settings: dict[str, str] = {}
        for line_number, raw_line in enumerate(stream, 1):
            line = re.sub(r"(^\s*[#;]|\s#).*", "", raw_line).strip()
            if not line or re.fullmatch(r"\[.*\]|---", line):
                continue
            if not (match := _SETTING.fullmatch(line)):
                raise UsageError(f"{stream.name}, line {line_number}: {line!r} is not name = value")
            name = match[1].lower().replace("-", "_")
            value = "true" if match[2] is None else match[2].strip(_QUOTES)
            if not value or settings.setdefault(name, value) != value:
                problem = "is set twice" if value else "has no value"
                raise UsageError(f"{stream.name}, line {line_number}: {name} {problem}")
        return settings


def _open_text(path: str, mode: str = "r") -> TextIO:
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read the config file {path}: {error.strerror}") from None
    if len(data) > _MAX_CONFIG_BYTES:
        raise UsageError(f"the config file {path} is larger than 1 MiB")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError:
        text = data.decode("cp1252", errors="replace")
    # Editors leave invisible characters: further byte-order marks, zero-width spaces, a final ^Z.
    text = "".join(c for c in text if unicodedata.category(c) != "Cf").rstrip("\x1a")
    stream = io.StringIO(text, newline=None)
    stream.name = path
    return stream
