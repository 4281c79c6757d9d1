"""A client for PMI-1, the protocol between the mpiexec of MPICH or Intel MPI and the processes that it starts.

A request and its reply are each one line of `key=value` words, on the socket that PMI_FD names. The instances
need it only to learn instance 0's address. mpi4py could do that too, but only if it is built for the
launcher's own MPI library; with any other, each process silently becomes a job of its own.
"""

from __future__ import annotations

import atexit
import contextlib
import os
import select
import stat
import sys

from ipubench.errors import Exit
from ipubench.launch.variables import read_numbers


class PmiClient:
    def __init__(self, descriptor: int, timeout: float) -> None:
        self._descriptor, self._timeout = descriptor, timeout
        self._request("cmd=init pmi_version=1 pmi_subversion=1")
        atexit.register(self._finalize)
        self._space = self._request("cmd=get_my_kvsname")["kvsname"]

    def broadcast(self, text: str | None) -> str:
        """Return the text that one instance gives, while the others give None. It must hold no space."""
        where = f"kvsname={self._space} key=ipubench"
        if text is not None:
            self._request(f"cmd=put {where} value={text}")
        self._request("cmd=barrier_in")
        return self._request(f"cmd=get {where}")["value"]

    def abort(self) -> None:
        """Have mpiexec kill every instance."""
        atexit.unregister(self._finalize)
        with contextlib.suppress(OSError):
            self._request(f"cmd=abort exitcode={int(Exit.FAILED)}")

    def _finalize(self) -> None:
        """Without this, mpiexec takes any exit for a crash, and reports another exit code than ours."""
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi and mpi.Is_initialized() and (mpi.Is_finalized() or mpi.COMM_WORLD.size > 1):
            return  # the user's code uses MPI over the same socket, and finalizes it
        with contextlib.suppress(OSError):
            self._request("cmd=finalize")

    def _request(self, line: str) -> dict[str, str]:
        os.write(self._descriptor, f"{line}\n".encode())
        reply = b""
        while not reply.endswith(b"\n"):
            # Not a socket timeout, which would make the socket non-blocking for MPI as well.
            if not select.select([self._descriptor], [], [], self._timeout)[0]:
                raise TimeoutError(f"mpiexec did not answer `{line}` within {self._timeout:g} s")
            if not (chunk := os.read(self._descriptor, 4096)):
                raise ConnectionError("mpiexec closed its connection")
            reply += chunk
        fields = dict(word.split("=", 1) for word in reply.decode().split() if "=" in word)
        if fields.get("rc", "0") != "0":
            raise ConnectionError(f"mpiexec answered `{line}` with `{reply.decode().strip()}`")
        return fields


def pmi_descriptor() -> int | None:
    """The socket to mpiexec. A wrapper between mpiexec and this process may have closed it."""
    descriptor = read_numbers([], ["PMI_FD"], os.environ).get("PMI_FD")
    with contextlib.suppress(OSError, OverflowError):
        if descriptor is not None and stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            return descriptor
    return None
