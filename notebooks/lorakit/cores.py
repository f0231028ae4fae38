"""How many cores this process may really use. In a container, `os.cpu_count` gives the whole host's."""

import os
from collections.abc import Iterator
from pathlib import Path


def usable_cores(root: Path = Path("/")) -> int:
    """The least of the machine's cores, those that the process is pinned to, and its control groups' quotas."""
    pinned = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quotas = [quota for group in _control_groups(root) if (quota := _quota(group))]
    return max(1, int(min([pinned or 1, *quotas])))


def _control_groups(root: Path) -> Iterator[Path]:
    """The folders of the process's group and of all above it, since any of them may set a limit."""
    listing = root / "proc/self/cgroup"
    if not listing.exists():  # only Linux has it
        return
    for line in listing.read_text().splitlines():
        _, controllers, name = line.split(":", 2)
        is_version_2 = not controllers
        if is_version_2 or "cpu" in controllers.split(","):
            group = Path(name.lstrip("/"))
            yield from (root / "sys/fs/cgroup" / controllers / folder for folder in (group, *group.parents))


def _quota(group: Path) -> float | None:
    """In cores. None if the group sets no limit."""
    try:
        if (group / "cpu.max").exists():
            allowed, period = (group / "cpu.max").read_text().split()
        else:
            allowed, period = ((group / f"cpu.cfs_{name}_us").read_text().strip() for name in ("quota", "period"))
    except OSError:
        return None
    return None if allowed in ("max", "-1") else int(allowed) / int(period)
