"""Keeps a worker's sockets on loopback."""

from __future__ import annotations

import errno
import ipaddress
import socket
from collections.abc import Callable
from typing import Any


class NetworkRefused(OSError):
    def __init__(self) -> None:
        super().__init__(errno.ENETUNREACH, "workers use no network beyond loopback")


def _is_loopback(host: object) -> bool:
    name = host.decode() if isinstance(host, bytes) else host
    if name in (None, "", "localhost"):
        return True
    try:
        return ipaddress.ip_address(str(name)).is_loopback
    except ValueError:
        return False


def _guard_socket_method(name: str) -> None:
    real = getattr(socket.socket, name)

    def guarded(self: socket.socket, *args: Any) -> Any:
        if self.family in (socket.AF_INET, socket.AF_INET6) and not _is_loopback(args[-1][0]):
            raise NetworkRefused
        return real(self, *args)

    setattr(socket.socket, name, guarded)


def _guard_lookup(real: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(host: object, *args: Any, **kwargs: Any) -> Any:
        if not _is_loopback(host):
            raise NetworkRefused
        return real(host, *args, **kwargs)

    return guarded


def confine_to_loopback() -> None:
    """A second defence, behind the variables that tell vLLM and its libraries to stay offline."""
    for name in ("connect", "connect_ex", "sendto"):
        _guard_socket_method(name)
    for name in ("getaddrinfo", "gethostbyname", "gethostbyname_ex"):
        setattr(socket, name, _guard_lookup(getattr(socket, name)))
