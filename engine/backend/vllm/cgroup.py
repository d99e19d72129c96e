"""The CPU and memory that this process may use, which in a container is less than the machine has.

vLLM reads the CPU quota too, but only after importing torch, which has chosen its thread count by then.
"""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

MEMBERSHIP = Path("/proc/self/cgroup")
MOUNT = Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Physical cores, within the affinity mask and the quota. More threads than that only get throttled."""
    quotas = [*_values("", "cpu.max"), *_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us")]
    limits = [math.floor(quota / period) for quota, period in quotas]
    return max(1, min(len(os.sched_getaffinity(0)), psutil.cpu_count(logical=False) or 1, *limits))


def usable_memory() -> int:
    """The available memory in bytes, or the cgroup's limit if that is lower."""
    limits = [*_values("", "memory.max"), *_values("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().available, *(limit for (limit,) in limits)])


def _values(controller: str, *files: str) -> Iterator[list[int]]:
    """The numbers in these files, for this process's cgroup and each one above it. Version 2's controller is ""."""
    for line in MEMBERSHIP.read_text().splitlines() if MEMBERSHIP.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            for folder in (MOUNT / controller / part for part in (group, *group.parents)):
                words = [
                    word for name in files if (folder / name).exists() for word in (folder / name).read_text().split()
                ]
                if words and all(map(str.isdigit, words)):  # "max" and -1 mean no limit.
                    yield [int(word) for word in words]
