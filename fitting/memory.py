"""How much memory this process may use."""

from pathlib import Path

import psutil

GROUPS, LIMITS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def allowed() -> int:
    """The machine's bytes, or the least limit of a container or a job that it runs in."""
    found = [psutil.virtual_memory().total]
    for line in GROUPS.read_text().splitlines() if GROUPS.exists() else ():
        group = Path(line.split(":", 2)[2].lstrip("/"))
        for folder in (group, *group.parents):
            files = (folder / "memory.max", "memory" / folder / "memory.limit_in_bytes")
            limits = ((LIMITS / x).read_text().strip() for x in files if (LIMITS / x).exists())
            found += [int(limit) for limit in limits if limit.isdigit()]
    return min(found)
