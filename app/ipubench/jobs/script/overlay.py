"""Show a process the user's folders through overlay mounts, which keep its writes in a temporary folder."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import stat
from pathlib import Path

from ipubench.host.cores import read_setting
from ipubench.probe.files.rules import FileRules

# From Linux's sched.h, mount.h and capability.h.
_NEW_MOUNTS, _NEW_USER = 0x20000, 0x10000000
_BIND, _RECURSIVE, _SLAVE = 0x1000, 0x4000, 0x80000
_CAP_SYS_ADMIN = 21
_libc = ctypes.CDLL(None, use_errno=True)


def can_mount() -> bool:
    """Whether this process may mount without a user namespace, in which only its own user and group exist."""
    capabilities = re.search(r"CapEff:\s*(\w+)", read_setting(Path("/proc/self/status")))
    return bool(capabilities and int(capabilities[1], 16) >> _CAP_SYS_ADMIN & 1)


def hide(path: Path) -> None:
    """In a layer of an overlay mount, hide what the layers below it have at this path."""
    os.mknod(path, stat.S_IFCHR, os.makedev(0, 0))


def enter_overlay(rules: FileRules) -> None:
    """Call this in a new process, before it runs the command. The mounts end with that process's descendants."""
    working_folder, scratch = os.getcwd(), Path(rules.scratch)
    # Without these options, the writes could refer to the user's files instead of holding whole copies.
    options = "index=off,metacopy=off,redirect_dir=nofollow"
    hide(scratch / "hidden")  # fails where the temporary folder could not hold a layer
    if not can_mount():
        os.setxattr(scratch, "user.overlay.test", b"")
        options += ",userxattr"
        _enter_user_namespace()
    _check("namespaces are refused", _libc.unshare(_NEW_MOUNTS))
    _mount("none", "/", "", _RECURSIVE | _SLAVE)
    overlays = [([folder], rules.writes + folder) for folder in rules.folders]
    if rules.revision:
        overlays.append((list(rules.revision), str(scratch / "revision")))
    # Every path is opened before any is covered. Descriptors also spare us the escaping of commas and colons.
    mounts = []
    for number, (layers, writes) in enumerate(overlays):
        work = scratch / f"work{number}"
        work.mkdir()
        os.makedirs(writes)
        shutil.copymode(layers[-1], writes)
        paths = (
            f"lowerdir={':'.join(map(_opened, layers))},upperdir={_opened(writes)},workdir={_opened(work)}"
        )
        mounts.append(("overlay", layers[-1], "overlay", 0, f"{paths},{options}"))
    os.mkdir(rules.overlay_sign)
    _mount("tmpfs", rules.overlay_sign, "tmpfs", 0)
    mounts += [(_opened(path), path, "", _BIND | _RECURSIVE, "") for path in (*rules.shared, rules.scratch)]
    for mount in mounts:
        _mount(*mount)
    os.chdir(working_folder)


def _enter_user_namespace() -> None:
    user, group = os.geteuid(), os.getegid()
    _check("namespaces are refused", _libc.unshare(_NEW_USER))
    for name, text in (
        ("setgroups", "deny"),
        ("uid_map", f"{user} {user} 1"),
        ("gid_map", f"{group} {group} 1"),
    ):
        Path("/proc/self", name).write_text(text)


def _opened(path: str | Path) -> str:
    return f"/proc/self/fd/{os.open(path, os.O_PATH)}"


def _mount(source: str, target: str, kind: str, flags: int, options: str = "") -> None:
    names = map(os.fsencode, (source, target, kind))
    _check(f"mounting on {target} is refused", _libc.mount(*names, ctypes.c_ulong(flags), options.encode()))


def _check(problem: str, status: int) -> None:
    if status:
        raise OSError(ctypes.get_errno(), problem)
