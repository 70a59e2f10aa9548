"""Read the CPU quota that Linux control groups impose on this process."""

import math
import os  # pathlib is slow to import

# The files that hold the quota and its period, by the file system type of cgroup v2 and v1.
QUOTA_FILENAMES = {"cgroup2": ["cpu.max"], "cgroup": ["cpu.cfs_quota_us", "cpu.cfs_period_us"]}
DEFAULT_MOUNT_POINTS = {"cgroup2": "/sys/fs/cgroup", "cgroup": "/sys/fs/cgroup/cpu"}


def _read_lines(path: str) -> list[str]:
    try:
        with open(path, errors="surrogateescape") as file:
            return file.read().splitlines()
    except OSError:
        return []


def _find_cgroup(root: str, filesystem: str) -> tuple[str, list[str]]:
    """Return the CPU hierarchy's mount point, and the path components from it to our cgroup."""
    path = "/"
    for line in _read_lines(f"{root}/proc/self/cgroup"):
        _, controllers, cgroup_path = line.split(":", 2)
        if ("cpu" if filesystem == "cgroup" else "") in controllers.split(","):
            path = cgroup_path

    mount_point, relative_path = DEFAULT_MOUNT_POINTS[filesystem], path
    for line in _read_lines(f"{root}/proc/self/mountinfo"):
        fields = line.split(" ")
        mount_type, options = fields[-3], fields[-1].split(",")
        if mount_type == filesystem and (filesystem == "cgroup2" or "cpu" in options):
            # A container can mount a subtree of the hierarchy, whose path is in fields[3].
            candidate = os.path.relpath(path, fields[3])
            if not candidate.startswith(".."):
                mount_point, relative_path = fields[4], candidate
    return root + mount_point, relative_path.split("/")


def read_cpu_quota(root: str = "") -> int | None:
    """Return the smallest quota on the process's cgroup and its ancestors, rounded up to cores.

    `root` is prefixed to every path. The result is None if there is no quota.
    """
    quotas = []
    for filesystem, filenames in QUOTA_FILENAMES.items():
        mount_point, components = _find_cgroup(root, filesystem)
        for depth in range(len(components) + 1):
            directory = os.path.join(mount_point, *components[:depth])
            lines = [line for name in filenames for line in _read_lines(f"{directory}/{name}")]
            match " ".join(lines).split():
                case [quota, period] if quota.isdigit():  # "max" and "-1" mean unlimited
                    quotas.append(math.ceil(int(quota) / int(period)))
    return min(quotas, default=None)
