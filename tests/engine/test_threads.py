"""The thread limit: cgroup quotas, other users of OpenMP, and worker processes."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import threadpoolctl

import cynn
from cynn.engine.cgroups import read_cpu_quota

pytestmark = pytest.mark.skipif(not cynn.build_info()["openmp"], reason="built without OpenMP")


def write_files(root, contents):
    for name, text in contents.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("mount_root", ["/", "/docker/abc"])
@pytest.mark.parametrize(
    ("quotas", "expected"),
    [
        ((None, None, None), None),
        ((150, None, None), 2),
        ((None, 300, None), 3),
        ((800, None, 50), 1),
        ((800, 200, 400), 2),
    ],
)
def test_cpu_quota_is_minimum_over_ancestors(tmp_path, version, mount_root, quotas, expected):
    hierarchy = "0:" if version == 2 else "4:cpu,cpuacct"
    filesystem = "cgroup2 cgroup2 rw" if version == 2 else "cgroup cgroup rw,cpu,cpuacct"
    contents = {
        "proc/self/cgroup": f"{hierarchy}:{mount_root.rstrip('/')}/job/step\n5:cpuset:/other",
        "proc/self/mountinfo": f"37 36 0:33 {mount_root} /groups rw shared:9 - {filesystem}",
    }
    for directory, quota in zip(["groups", "groups/job", "groups/job/step"], quotas, strict=True):
        if version == 2:
            contents[f"{directory}/cpu.max"] = f"{quota or 'max'} 100"
        else:
            contents[f"{directory}/cpu.cfs_quota_us"] = quota or -1
            contents[f"{directory}/cpu.cfs_period_us"] = 100
    write_files(tmp_path, contents)
    assert read_cpu_quota(str(tmp_path)) == expected


def test_cpu_quota_without_procfs(tmp_path):
    assert read_cpu_quota(str(tmp_path)) is None
    write_files(tmp_path, {"sys/fs/cgroup/cpu.max": "150000 100000"})
    assert read_cpu_quota(str(tmp_path)) == 2


def test_threadpoolctl_limit_is_thread_local():
    cynn.set_num_threads(4)
    for limit in 1, 2, 3, 8:
        with threadpoolctl.threadpool_limits(limit), ThreadPoolExecutor(1) as pool:
            assert cynn.get_num_threads() == min(limit, 4)
            assert pool.submit(cynn.get_num_threads).result() == 4
        assert cynn.get_num_threads() == 4


def test_set_num_threads_overrides_earlier_torch_limit(python):
    pytest.importorskip("torch")
    code = """
        import cynn, threadpoolctl, torch
        torch.set_num_threads(1)
        cynn.set_num_threads(2)
        print(cynn.get_num_threads(), torch.get_num_threads())
        with threadpoolctl.threadpool_limits(1):
            print(cynn.get_num_threads())
        print(cynn.get_num_threads(), torch.get_num_threads())
    """
    assert python(code) == "2 1\n1\n2 1\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only libgomp deadlocks after a fork")
def test_first_import_in_forked_child_after_torch_used_threads(python):
    pytest.importorskip("torch")
    code = """
        import os, signal, numpy as np, torch
        torch.set_num_threads(2)
        torch.ones(1000, 1000).exp().sum()
        if os.fork() == 0:
            signal.alarm(120)
            import cynn
            cynn.Linear(500, 500).predict(np.ones((200, 500)))
            os._exit(0)
        print(os.wait()[1])
    """
    assert python(code) == "0\n"


def test_get_num_threads_in_forked_children(python):
    code = """
        import os

        def print_child_limit():
            if os.fork() == 0:
                import cynn
                cynn.set_num_threads(2)
                print(cynn.get_num_threads(), flush=True)
                os._exit(0)
            os.wait()

        print_child_limit()  # OpenMP is not loaded yet, so the child can start threads
        import cynn
        print_child_limit()
    """
    assert python(code) == "2\n1\n"


def test_get_num_threads_in_joblib_workers(python):
    pytest.importorskip("joblib")
    code = """
        import cynn, joblib
        cynn.set_num_threads(2)
        if __name__ == "__main__":
            with joblib.parallel_config("loky", inner_max_num_threads=1):
                print(joblib.Parallel(2)([joblib.delayed(cynn.get_num_threads)()]))
            print(joblib.Parallel(2, "threading")([joblib.delayed(cynn.get_num_threads)()]))
    """
    assert python(code).split() == ["[1]", "[2]"]
