"""Holds an idle worker's pipes until a command asks for them. When it exits with them, the worker ends.

A script, on the standard library alone. It passes on what it reads from standard input.
"""

from __future__ import annotations

import contextlib
import os
import select
import socket
import struct
import sys
from pathlib import Path


def main() -> None:
    path, seconds, descriptors = Path(sys.argv[1]), float(sys.argv[2]), list(map(int, sys.argv[3:]))
    listener, pipes = socket.socket(fileno=descriptors[0]), descriptors[1:]
    record = sys.stdin.buffer.read()
    if os.fork():
        return
    try:
        # The pipe of replies becomes readable only if the worker dies.
        if descriptors[0] in select.select([descriptors[0], pipes[1]], [], [], seconds)[0]:
            connection = listener.accept()[0]
            _, user, _ = struct.unpack(
                "iII", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
            )
            if user == os.geteuid():
                with contextlib.suppress(OSError):
                    socket.send_fds(connection, [b"!"], pipes)
                    connection.sendall(record)
    finally:
        path.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
