"""Length-prefixed pickles over a socket. Each worker has its own, so its death can block no other."""

from __future__ import annotations

import contextlib
import pickle
import select
import socket
import struct
from typing import Any

_LENGTH = struct.Struct("!Q")
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)


class Channel:
    """Never blocks beyond the time it is given, not even in the middle of a message."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self._socket = connection
        self._poller = select.poll()
        self._received = bytearray()
        self._unsent = bytearray()

    def send(self, message: object) -> None:
        """What the socket has no room for goes out during later waits."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        self._unsent += _LENGTH.pack(len(data)) + data
        self._flush()

    def wait(self, seconds: float | None) -> bool:
        """Whether a whole message is here; may return early. EOFError once the other end has gone."""
        if self._has_message():
            return True
        self._poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        if self._poller.poll(None if seconds is None else seconds * 1000):
            self._flush()
            try:
                data = self._socket.recv(1 << 16)
            except BlockingIOError:
                return False
            except OSError:
                raise EOFError from None
            if not data:
                raise EOFError
            self._received += data
        return self._has_message()

    def take(self) -> Any:
        end = _LENGTH.size + _LENGTH.unpack_from(self._received)[0]
        data = self._received[_LENGTH.size : end]
        del self._received[:end]
        return pickle.loads(data)

    def hang_up(self) -> None:
        with contextlib.suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)
        self._socket.close()

    def _has_message(self) -> bool:
        size = len(self._received) - _LENGTH.size
        return size >= 0 and size >= _LENGTH.unpack_from(self._received)[0]

    def _flush(self) -> None:
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent, _NO_SIGPIPE)]
        except BlockingIOError:
            pass
        except OSError:
            # The other end has gone. Reading reports that, and nothing it sent is worth acting on.
            self._unsent.clear()
            self._received.clear()
            with contextlib.suppress(OSError):
                while self._socket.recv(1 << 16):
                    pass
