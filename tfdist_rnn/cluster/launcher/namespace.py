"""A private network for an all-local job, on Linux: a loopback interface that no other process can reach."""

import ctypes
import fcntl
import os
import socket
import struct
import sys
from pathlib import Path

_NEW_USER, _NEW_NETWORK = 0x10000000, 0x40000000
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 0x1


def enter_private_network() -> bool:
    """Moves this process, and so its children, into a new network namespace. Returns whether Linux allowed it."""
    if sys.platform != "linux":
        return False
    # Some systems grant the namespace and then deny its interface, and there is no way back. So a child tries first.
    child = os.fork()
    if child == 0:
        os._exit(0 if _enter() else 1)
    return os.waitpid(child, 0)[1] == 0 and _enter()


def _enter() -> bool:
    unshare = ctypes.CDLL(None).unshare
    user, group = os.geteuid(), os.getegid()
    try:
        if unshare(_NEW_NETWORK) != 0:
            if unshare(_NEW_USER | _NEW_NETWORK) != 0:
                return False
            # Without privileges it takes a user namespace too. Keeping our own ids keeps files ours.
            Path("/proc/self/setgroups").write_text("deny")
            Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
            Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
        with socket.socket() as handle:
            fcntl.ioctl(handle, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))
    except OSError:
        return False
    return True
