"""Sweeps that lose a worker or their own process, on one machine and on real Ray clusters."""

import json
import os
import signal
import subprocess
import sys

import psutil
import pytest
from helpers import LABKIT, is_gone, run, wait_until

import labkit
from labkit.bench.fleet import ray_cluster

# A case waits for as long as a file names it. Each node of the cluster passes for another device.
SUITE = """
import os, pathlib, time, labkit, labkit.devices
from my_kernels import twice

if card := os.environ.get("CARD"):
    labkit.devices.name = lambda device: card

def inputs(n):
    with open(pathlib.Path(FOLDER, f"began-{n}"), "a") as file:
        print(os.getpid(), file=file)
    while pathlib.Path(FOLDER, f"hold-{n}").exists():
        time.sleep(0.05)
    return n

suite = labkit.Suite(
    "mine", "shapes.csv", inputs, {"add": lambda x: x + x, "twice": twice},
    device="cpu", filler="none", max_time_s=0.01,
)
"""
CLUSTER = """
import os, sys
from ray.cluster_utils import Cluster

cluster = Cluster()
for card in "AB":
    os.environ["CARD"] = card
    cluster.add_node(num_cpus=1, object_store_memory=80 * 2**20, include_dashboard=False)
print(cluster.address, flush=True)
sys.stdin.read()
cluster.shutdown()
"""


@pytest.fixture
def project(tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "mine.py").write_text(f"FOLDER = {str(tmp_path)!r}{SUITE}")
    (folder / "my_kernels.py").write_text("def twice(x): return 2 * x")
    (folder / "shapes.csv").write_text("n\n1\n2\n3\n4\n5\n6")
    return folder


def start(project, *options, hold):
    for n in hold:
        (project.parent / f"hold-{n}").touch()
    return subprocess.Popen([*LABKIT, "run", "mine.py", *options], cwd=project)


def began(project, n):
    path = project.parent / f"began-{n}"
    return list(map(int, path.read_text().split())) if path.exists() else []


def recorded():
    return sorted(params["n"] for params in labkit.Store().results()["params"])[::2]


def test_kill_9_loses_no_finished_case_and_the_run_resumes(project, command, monkeypatch):
    process = start(project, "--isolate", hold=[3])
    (worker,) = wait_until(lambda: began(project, 3))
    process.kill()
    process.wait()
    wait_until(lambda: is_gone(worker))
    assert recorded() == [1, 2]

    (project.parent / "hold-3").unlink()
    monkeypatch.chdir(project)
    status, out, err = command("run mine.py --resume --json")
    assert status == 0 and "2 of 6 cases already" in err and len(json.loads(out)) == 12
    assert recorded() == [1, 2, 3, 4, 5, 6] and len(labkit.Store().runs()) == 1
    assert "Resuming" not in command("run mine.py --resume")[2]
    del sys.modules["my_kernels"]


@pytest.fixture
def address(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    for name, value in ray_cluster.private_settings().items():
        monkeypatch.setenv(name, value)
    env = {**os.environ, **ray_cluster.quiet_home(tmp_path)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", CLUSTER], env=env, **pipes) as cluster:
        yield cluster.stdout.readline().strip()


def test_a_worker_and_then_the_driver_are_killed(project, address):
    driver = start(project, "--ray", address, hold=[1, 2, 5])
    try:
        (first,), (second,) = (wait_until(lambda n=n: began(project, n)) for n in (1, 2))
        assert first != second and not began(project, 3)  # a case has its device to itself
        os.kill(first, signal.SIGKILL)
        wait_until(lambda: len(began(project, 1)) == 2)
        for n in (1, 2):
            (project.parent / f"hold-{n}").unlink()
        wait_until(lambda: recorded() == [1, 2, 3, 4, 6])
    finally:
        driver.kill()
        driver.wait()
    wait_until(lambda: is_gone(began(project, 5)[0]))
    (project.parent / "hold-5").unlink()

    done = run("run", "mine.py", "--ray", address, cwd=project)
    assert done.returncode == 0 and "5 of 6 cases already" in done.stderr, done.stderr
    # Twice for each case that was finished, the second time for the fresh data.
    assert [len(began(project, n)) for n in range(1, 7)] == [3, 2, 2, 2, 3, 2]
    results = labkit.Store().results()
    assert recorded() == [1, 2, 3, 4, 5, 6] and list(results["status"]) == ["ok"] * 12
    assert set(results.groupby("case")["device"].nunique()) == {1}
    assert sorted(labkit.Store().runs()["devices"].item()) == ["A", "B"]
    assert all(each["device"] == row for each, row in results[["environment", "device"]].to_numpy())
    assert done.stdout.count("wall time per call") == 2  # a table for each device


def test_a_local_cluster_is_private_and_ends_with_the_command(project):
    pytest.importorskip("ray")
    (project / "my_kernels.py").write_text(
        f"import os\ndef twice(x): return x * 2 * (os.environ['HOME'] == {os.environ['HOME']!r})"
    )
    driver = start(project, "--ray", "local", "--quick", hold=[2])
    try:
        wait_until(lambda: began(project, 2))
        family = psutil.Process(driver.pid).children(recursive=True)
        sockets = [each for member in family for each in member.net_connections()]
    finally:
        (project.parent / "hold-2").unlink()
        assert driver.wait(120) == 0
    listening = {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN}
    assert listening and listening <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert list(labkit.Store().results()["status"]) == ["ok"] * 4
    wait_until(lambda: all(is_gone(member.pid) for member in family))


@pytest.mark.gpu
def test_each_gpu_has_a_worker_and_a_broken_one_is_replaced(tmp_path):
    pytest.importorskip("ray")
    (tmp_path / "mine.py").write_text(
        "import labkit, torch\n"
        "suite = labkit.Suite('mine', [{'n': n} for n in (1000, 1, 2, 3)], "
        "lambda n: torch.full((8,), n, device='cuda'), {'v': lambda x: x[x]}, max_time_s=0.05)"
    )
    done = run("run", "mine.py", "--ray", "local", "--json", cwd=tmp_path)
    rows = json.loads(done.stdout)
    assert [row["status"] for row in rows] == ["error", "ok", "ok", "ok"], done.stderr
    assert all(" GPU " in row["environment"]["worker"] for row in rows)


@pytest.mark.parametrize("typed", ["head", "head:port", ":1"])
def test_an_address_that_is_none(typed):
    with pytest.raises(ValueError, match="HOST:PORT"):
        ray_cluster._check_reachable(typed)
