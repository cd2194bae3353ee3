"""Where a worker listens for other hosts, and with what key and patience."""

from __future__ import annotations

import contextlib
import hmac
import ipaddress
import os
import secrets
import socket
import tempfile
import urllib.parse
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from memmap_rpc.errors import MemmapRpcError

if TYPE_CHECKING:
    from memmap_rpc._net.gateway import Gateway

_INTERFACE_VARIABLES = "TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"
_PATIENCE = "MEMMAP_RPC_HEARTBEAT_TIMEOUT"
_OWN_KEY = secrets.token_bytes(32)


def signature(text: str, *, spans_hosts: bool) -> str:
    """Workers of one host need no key, so the file is not made for them."""
    key = os.fsencode(os.environ.get("MEMMAP_RPC_KEY", "").strip())
    if spans_hosts and not key:
        key = _key_from_file()
    return hmac.new(key, text.encode(), "sha256").hexdigest()


def _key_from_file() -> bytes:
    folder = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    path = Path(folder, "memmap_rpc", "key")
    try:
        if not path.exists():
            _create_key(path)
        mode, text = path.stat().st_mode, path.read_bytes().strip()
    except OSError:
        return _OWN_KEY  # Workers of this host need none, and the others are told what to do.
    if mode & 0o077:
        raise MemmapRpcError(f"Other users can read the key in {path}. Run chmod 600 on it.")
    if not text:
        raise MemmapRpcError(f"The key in {path} is empty. Delete that file to get a new one.")
    return text


def _create_key(path: Path) -> None:
    """Of several workers that do this at once, one wins, and none reads half a key."""
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile("w", dir=path.parent) as draft:
        print(secrets.token_hex(32), file=draft, flush=True)
        with contextlib.suppress(FileExistsError):
            os.link(draft.name, path)


def new_gateway(group_name: str, store_host: str | None) -> Gateway:
    from memmap_rpc._net.gateway import Gateway  # A group of one host does without ZeroMQ.

    key = signature(f"connect {group_name}", spans_hosts=True)
    return Gateway(_own_ip(store_host), key.encode(), patience())


def check_reachable(who: str, address: str) -> None:
    """Call this for a worker that is in a group with another network."""
    ip = urllib.parse.urlparse(address.rpartition("|")[2]).hostname
    if ip is not None and ipaddress.ip_address(ip).is_loopback:
        raise MemmapRpcError(
            f"The other hosts could not reach {who} at {ip}. Name the network interface "
            f"that they can reach in {_INTERFACE_VARIABLES[0]}."
        )


def network_of(address: str) -> str | None:
    """What workers of one network namespace have in common, whatever their users."""
    return address.split("|")[1].partition("-")[0] if "|" in address else None


def _own_ip(store_host: str | None) -> str:
    """That of the interface that the user names, or else of the one that leads to the store."""
    for variable in _INTERFACE_VARIABLES:
        if interface := os.environ.get(variable, "").split(",")[0].strip():
            found = sorted(psutil.net_if_addrs().get(interface, ()), key=lambda each: each.family)
            for each in found:
                if each.family in (socket.AF_INET, socket.AF_INET6) and "%" not in each.address:
                    return each.address
            raise MemmapRpcError(
                f"{variable} is {interface!r}, but no such interface has an address."
            )
    host = store_host or socket.gethostname()
    try:
        family, *_, address = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM))
    except socket.gaierror:
        return "127.0.0.1"
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect(address)  # This looks up the route, and sends nothing.
        return str(probe.getsockname()[0])


def patience() -> float:
    text = os.environ.get(_PATIENCE, "30")
    try:
        if 0.1 <= (seconds := float(text)) <= 86_400:
            return seconds
    except ValueError:
        pass
    raise MemmapRpcError(f"{_PATIENCE} must be from 0.1 to 86400 seconds, not {text!r}.")
