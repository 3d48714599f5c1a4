"""How a host's name becomes an address, alike for the HTTP server and for a cluster's nodes."""

import ipaddress
import socket
from typing import Any


def resolve(host: str, port: int) -> tuple[socket.AddressFamily, Any]:
    """Return a host's family and socket address. IPv4 wins, as most clients of "localhost" expect.

    Raises `OSError`, or `UnicodeError` for a name that DNS cannot spell.
    """
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, address


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
