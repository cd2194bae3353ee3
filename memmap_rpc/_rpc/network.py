"""Where a worker listens for other hosts, and with what key and patience."""

from __future__ import annotations

import hmac
import ipaddress
import os
import socket
from typing import TYPE_CHECKING

import psutil

from memmap_rpc.errors import MemmapRpcError

if TYPE_CHECKING:
    from memmap_rpc._net.gateway import Gateway

_INTERFACE_VARIABLES = "TP_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"
_PATIENCE = "MEMMAP_RPC_HEARTBEAT_TIMEOUT"


def signature(text: str) -> str:
    """Without MEMMAP_RPC_KEY, anybody who knows `text` can make this."""
    key = os.environ.get("MEMMAP_RPC_KEY", "").strip()
    return hmac.new(os.fsencode(key), text.encode(), "sha256").hexdigest()


def new_gateway(group_name: str, store_host: str | None, *, spans_networks: bool) -> Gateway:
    from memmap_rpc._net.gateway import Gateway  # A group of one host does without ZeroMQ.

    ip = _own_ip(store_host)
    if spans_networks and ipaddress.ip_address(ip).is_loopback:
        raise MemmapRpcError(
            f"The other hosts could not reach this worker at {ip}. Name the network interface "
            f"that they can reach in {_INTERFACE_VARIABLES[0]}."
        )
    return Gateway(ip, signature(f"connect {group_name}").encode(), patience())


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
