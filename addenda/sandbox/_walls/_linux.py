"""Linux system calls that Python's `os` lacks. This imports anywhere; callers check `LINUX`."""

import contextlib
import ctypes
import os
import struct
import sys

LINUX = sys.platform == "linux"
libc = ctypes.CDLL(None, use_errno=True)

PR_SET_PDEATHSIG, PR_SET_NAME, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 15, 36, 38

# name: (x86_64, aarch64). The newer architecture lacks the oldest calls.
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "acct": (163, 89), "add_key": (248, 217), "bind": (49, 200), "bpf": (321, 280),
    "chmod": (90, None), "chown": (92, None), "chroot": (161, 51), "clone": (56, 220),
    "clone3": (435, 435), "connect": (42, 203), "execve": (59, 221), "execveat": (322, 281),
    "fanotify_init": (300, 262), "fchmod": (91, 52), "fchmodat": (268, 53),
    "fchmodat2": (452, 452), "fchown": (93, 55), "fchownat": (260, 54), "fcntl": (72, 25),
    "fork": (57, None), "fremovexattr": (199, 16), "fsetxattr": (190, 7), "fsopen": (430, 430),
    "fspick": (433, 433), "futimesat": (261, None), "getxattr": (191, 8),
    "inotify_add_watch": (254, 27), "io_uring_setup": (425, 425), "ioctl": (16, 29),
    "ioprio_set": (251, 30), "kcmp": (312, 272), "keyctl": (250, 219), "kill": (62, 129),
    "landlock_add_rule": (445, 445), "landlock_create_ruleset": (444, 444),
    "landlock_restrict_self": (446, 446), "lchown": (94, None), "lgetxattr": (192, 9),
    "listxattr": (194, 11), "llistxattr": (195, 12), "lremovexattr": (198, 15),
    "listen": (50, 201), "pidfd_open": (434, 434), "sendto": (44, 206),
    "sendmsg": (46, 211), "sendmmsg": (307, 269),
    "lsetxattr": (189, 6), "memfd_create": (319, 279), "migrate_pages": (256, 238),
    "mount": (165, 40), "mount_setattr": (442, 442), "move_mount": (429, 429),
    "move_pages": (279, 239), "mq_open": (240, 180), "mq_unlink": (241, 181),
    "msgctl": (71, 187), "msgget": (68, 186), "msgrcv": (70, 188), "msgsnd": (69, 189),
    "open": (2, None), "open_by_handle_at": (304, 265), "open_tree": (428, 428),
    "openat": (257, 56), "openat2": (437, 437), "perf_event_open": (298, 241),
    "pidfd_getfd": (438, 438), "pidfd_send_signal": (424, 424), "pivot_root": (155, 41),
    "prlimit64": (302, 261), "process_madvise": (440, 440), "process_mrelease": (448, 448),
    "process_vm_readv": (310, 270), "process_vm_writev": (311, 271), "ptrace": (101, 117),
    "quotactl": (179, 60), "removexattr": (197, 14), "request_key": (249, 218),
    "rt_sigqueueinfo": (129, 138), "rt_tgsigqueueinfo": (297, 240),
    "sched_setaffinity": (203, 122), "sched_setattr": (314, 274), "sched_setparam": (142, 118),
    "sched_setscheduler": (144, 119), "seccomp": (317, 277), "semctl": (66, 191),
    "semget": (64, 190), "semop": (65, 193), "semtimedop": (220, 192), "setns": (308, 268),
    "setpriority": (141, 140), "setxattr": (188, 5), "shmat": (30, 196), "shmctl": (31, 195),
    "shmget": (29, 194), "socket": (41, 198), "socketpair": (53, 199), "syslog": (103, 116),
    "tgkill": (234, 131), "tkill": (200, 130), "truncate": (76, 45), "umount2": (166, 39),
    "unshare": (272, 97), "userfaultfd": (323, 282), "utime": (132, None),
    "utimensat": (280, 88), "utimes": (235, None), "vfork": (58, None),
    "creat": (85, None), "fallocate": (285, 47), "link": (86, None), "linkat": (265, 37),
    "mkdir": (83, None), "mkdirat": (258, 34), "mknod": (133, None), "mknodat": (259, 33),
    "rename": (82, None), "renameat": (264, 38), "renameat2": (316, 276), "rmdir": (84, None),
    "symlink": (88, None), "symlinkat": (266, 36), "unlink": (87, None), "unlinkat": (263, 35),
    "prctl": (157, 167), "inotify_init": (253, None), "inotify_init1": (294, 26),
    "setsockopt": (54, 208),
}  # fmt: skip
_ARCHITECTURES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}

_machine = os.uname().machine
SUPPORTED = LINUX and _machine in _ARCHITECTURES and struct.calcsize("P") == 8
_column, AUDIT_ARCH = _ARCHITECTURES.get(_machine, (0, 0))
SYSCALLS = {name: n for name, numbers in _NUMBERS.items() if (n := numbers[_column]) is not None}
NEWEST_KNOWN_SYSCALL = 462

if LINUX:
    _syscall, _prctl = libc.syscall, libc.prctl
    _syscall.restype = ctypes.c_long


def syscall(name: str, *arguments: int | bytes | None) -> int:
    return checked(_syscall(*map(_word, (SYSCALLS[name], *arguments))))


def prctl(option: int, argument: int | bytes) -> None:
    """Call `prctl`, or do nothing off Linux, where there is no kernel isolation."""
    if LINUX:
        checked(_prctl(option, *map(_word, (argument, 0, 0, 0))))


def adopt_orphans() -> None:
    """Become the parent of descendants that lose theirs. Older versions of gVisor cannot."""
    with contextlib.suppress(OSError):
        prctl(PR_SET_CHILD_SUBREAPER, 1)


def drop_capabilities() -> None:
    """Drop this process's Linux capabilities.

    Root keeps only its right to use files that others own, which Landlock still bounds.
    """
    chown, dac_override, fowner = 1 << 0, 1 << 1, 1 << 3
    header = ctypes.create_string_buffer(struct.pack("Ii", 0x20080522, 0))
    held = ctypes.create_string_buffer(24)
    checked(libc.capget(header, held))
    wanted = chown | dac_override | fowner if os.geteuid() == 0 else 0
    kept = struct.unpack_from("I", held)[0] & wanted
    checked(libc.capset(header, struct.pack("6I", kept, kept, 0, 0, 0, 0)))


def checked(result: int) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code))
    return result


def _word(argument: int | bytes | None) -> ctypes.c_long | bytes | None:
    return ctypes.c_long(argument) if isinstance(argument, int) else argument
