"""The address at which other hosts reach this one."""

import socket

import psutil

from stage.api import SetupError


def find_interface(interface: str | None, node: str) -> tuple[str, str]:
    """Return the name and IPv4 address of `interface`, or by default of the one `node` is on."""
    known = [
        (name, address.address)
        for name, addresses in psutil.net_if_addrs().items()
        for address in addresses
        if address.family == socket.AF_INET
    ]
    for name, address in known:
        if name == interface if interface else address == socket.gethostbyname(node):
            return name.partition(":")[0], address
    wanted = f"is named {interface}" if interface else f"has the address {node}"
    listed = ", ".join(f"{name} ({address})" for name, address in known)
    raise SetupError(f"no network interface {wanted}; set cluster.interface to one of: {listed}")


def has_link(interface: str) -> bool:
    return psutil.net_if_stats()[interface].isup


def any_port(host: str) -> str:
    return f"tcp://{host}:*"
