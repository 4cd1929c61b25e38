"""On PYTHONPATH, this takes from every process the calls that Windows or macOS lacks."""

import os
import select
import selectors  # noqa: F401 (The standard library may keep what it has chosen for Linux.)
import signal
import subprocess  # noqa: F401

import psutil  # noqa: F401

MISSING = {
    os: "sched_getaffinity sched_setaffinity sched_yield killpg getpgid getuid symlink",
    select: "poll epoll",
    signal: "SIGHUP SIGUSR1 SIGURG pthread_kill",
}
for module, names in MISSING.items():
    for name in names.split():
        delattr(module, name)
