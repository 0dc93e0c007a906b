"""The server's socket. Imports nothing heavy, so a mistake in the address shows at once."""

import socket
from ipaddress import ip_address
from typing import Any

from hybrid_grpo.config.engines import KEY_VARIABLE
from hybrid_grpo.errors import UserError


def is_loopback(address: str) -> bool:
    return ip_address(address).is_loopback


def checked_address(host: str, port: int, key: str | None) -> tuple[socket.AddressFamily, Any]:
    """Resolve `host`, and refuse an address that other machines can reach unless there is a `key`.

    The name is resolved only once, so the address that is bound is the address that was checked.
    """
    try:
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError) as error:
        raise UserError(f"--host {host} is no address ({error}). Give one of this machine's.") from error
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    if key is None and not is_loopback(str(address[0])):
        raise UserError(
            f"--host {host} would let other machines replace the weights. Set {KEY_VARIABLE} to a secret, here and for "
            "the trainer (`openssl rand -hex 32` makes one), or leave --host out."
        )
    return family, address


def bind(host: str, port: int, key: str | None) -> socket.socket:
    """Return a bound socket, which refuses connections until `listen` is called."""
    family, address = checked_address(host, port, key)
    bound = socket.socket(family)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # the last server's connections may linger
        bound.bind(address)
    except OSError as error:
        bound.close()
        raise _listen_error(host, port, error) from error
    return bound


def listen(bound: socket.socket) -> None:
    """Start listening. Two servers that start together can both bind a port, and the slower one fails here."""
    host, port = bound.getsockname()[:2]
    try:
        bound.listen()
    except OSError as error:
        raise _listen_error(host, port, error) from error


def _listen_error(host: str, port: int, error: OSError) -> UserError:
    return UserError(f"Can't listen on {host}:{port} ({error.strerror}). Give another --host or --port.")
