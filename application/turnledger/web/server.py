"""Listens on an address, and runs the viewer there."""

import socket

import uvicorn
from starlette.types import ASGIApp

from turnledger import InvalidArgument


class Server(uvicorn.Server):
    def __init__(self, app: ASGIApp) -> None:
        # An access log would hold what people searched for.
        config = uvicorn.Config(
            app,
            access_log=False,
            log_config=None,
            log_level="warning",
            server_header=False,
            ws="none",
        )
        super().__init__(config)


def listen(host: str, port: int) -> socket.socket:
    """Bound before the server starts, so that a taken port is one clear message."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]  # The rest repeats the address.
        raise InvalidArgument(
            f"The viewer cannot listen on {host}, port {port}: {reason}. "
            "Choose another --host or --port."
        ) from None
    # asyncio does this only for sockets of its own, and without it a small answer waits 40 ms.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"
