import json
import os
import shutil
import subprocess
import sys
import threading
from datetime import datetime

import psutil
import pytest
from cronsim import CronSim
from helpers import AWKWARD, LABKIT, is_gone, result, wait_until, write_notebook

import labkit
from labkit.reports import locks
from labkit.reports.run_records import records
from labkit.reports.schedule import read_schedule
from labkit.reports.when import Recurrence

# Empty stand-ins for all that a cron reads and writes, which only this process's mounts have.
APART = """
for folder in /var/spool/cron/crontabs /etc/cron.d /run
do mount -t tmpfs -o mode=755 x $folder; done
mount --bind /dev/null /etc/crontab
echo ready; read line
"""
RECORDS = """
import json, os, uuid, labkit
run, now = uuid.uuid4().hex, __import__("datetime").datetime.now().isoformat()
row = json.load(open("row.json")) | {"id": run, "run": run, "measurement": run, "measured_at": now}
row["environment"]["scheduled"] = os.environ["LABKIT_SCHEDULED"]
labkit.Store()._append([row])
"""


def write_schedule(path, *reports, top=""):
    def table(report):
        lines = (f"{key} = {json.dumps(value)}" for key, value in report.items())
        return "\n".join(["[[report]]", *lines])

    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join([top, *map(table, reports)]))
    return path


@pytest.fixture
def cron(tmp_path, monkeypatch):
    """The real crontab command, on a spool of its own. Gives the way to run a program there."""
    if not all(map(shutil.which, ("cron", "crontab", "faketime", "unshare", "nsenter"))):
        pytest.skip("needs cron and faketime")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["unshare", "--mount", "sh", "-ec", APART], **pipes) as holder:
        if holder.stdout.readline() != "ready\n":
            pytest.skip("needs the right to make a mount namespace")
        inside = ["nsenter", f"--target={holder.pid}", "--mount"]
        (shim := tmp_path / "bin/crontab").parent.mkdir()
        shim.write_text(f'#!/bin/sh\nexec {" ".join(inside)} {shutil.which("crontab")} "$@"\n')
        shim.chmod(0o755)
        monkeypatch.setenv("PATH", f"{shim.parent}:{os.environ['PATH']}")
        yield inside


def crontab():
    return subprocess.run(["crontab", "-l"], capture_output=True, check=True).stdout


def test_a_real_cron_runs_a_report(cron, command, tmp_path, page):
    from playwright.sync_api import expect

    folder = tmp_path / "a 'team' 100% \\ {x} $HOME"
    report = {
        "name": AWKWARD,
        "notebook": "op.py",
        "when": "mon-fri 02:30",
        "parameters.quick": True,
    }
    path = write_schedule(folder / "nightly.toml", report, top=f'env.LABKIT_LOCKS = "{tmp_path}"')
    (folder / "op.py").write_text(
        f"import labkit\nsuite = labkit.Suite('mine', [{{'name': {AWKWARD!r}}}], lambda name: 1, "
        "{'v': abs}, device='cpu', filler='none')"
    )
    assert command("schedule install", path)[0] == 0
    # Only the daemon's clock is set, to just before the time, which spares the test a minute.
    start = [*cron, "faketime", "-f", "@2027-01-04 02:29:57", "cron", "-f"]
    with subprocess.Popen(start) as daemon:
        try:
            log = folder / "reports/schedule.log"
            wait_until(
                lambda: log.exists() and any(s in log.read_text() for s in ("Updated", "labkit: "))
            )
        finally:
            for process in psutil.Process(daemon.pid).children(recursive=True):
                process.terminate()
    (record,) = records(folder / "reports")
    assert (record.report, record.status, record.results) == (AWKWARD, "ok", 1), log.read_text()
    assert list(labkit.Store().results()["params"]) == [{"name": AWKWARD}]
    assert not list(tmp_path.rglob("pwned")) and not os.path.exists(os.path.expanduser("~/pwned"))

    page.on("dialog", pytest.fail)
    page.goto((folder / "reports/index.html").as_uri())
    expect(page.locator("td b").first).to_have_text(AWKWARD)
    expect(page.locator(".lk-spark")).to_have_count(1)
    assert not page.locator("img").count()
    page.get_by_role("link", name="report").first.click()
    expect(page.locator(".lk-case").last).to_have_text(AWKWARD)
    assert not page.locator("img").count() and not page.blocked


def test_install_list_and_remove_leave_other_lines_alone(cron, command, tmp_path):
    theirs = b"MAILTO=me\n# caf\xe9, about labkit\n\n@daily backup # labkit\n"
    subprocess.run(["crontab", "-"], input=theirs, check=True)
    first = write_schedule(tmp_path / "a.toml", {"notebook": "matmul", "when": "hourly"})
    second = write_schedule(
        tmp_path / "b.toml",
        {"notebook": "conv", "name": AWKWARD, "when": "sat,sun 3:05"},
        {"notebook": "decode"},
    )
    assert [command("schedule install", path)[0] for path in (first, second, first)] == [0] * 3
    listed = json.loads(command("schedule list --json")[1])
    wanted = [(AWKWARD, "5 3 * * 0,6", str(second)), ("matmul", "0 * * * *", str(first))]
    assert [(row["report"], row["cron"], row["file"]) for row in listed] == wanted

    before = crontab()
    write_schedule(first, {"notebook": "matmul", "when": "hourly", "parameters.quik": True})
    assert "no parameter 'quik'" in command("schedule install", first)[2] and crontab() == before
    first.unlink()
    assert "(missing)" in command("schedule list")[1]
    assert [command("schedule remove", path)[0] for path in (first, second, first)] == [0, 0, 2]
    assert crontab() == theirs


def test_failed_and_timed_out_reports_are_shown_with_logs_and_others_still_run(command, tmp_path):
    write_notebook(tmp_path / "records.ipynb", "fail = False", RECORDS, "assert not fail, '<b>why'")
    hang = "import os, time; open('pid', 'w').write(str(os.getpid())); time.sleep(1000)"
    write_notebook(tmp_path / "hangs.ipynb", "", hang)
    reports = {"notebook": "hangs.ipynb", "timeout": "10s"}, {"notebook": "absent.ipynb"}
    path = write_schedule(tmp_path / "s.toml", *reports, {"notebook": "records.ipynb"})
    (tmp_path / "row.json").write_text(json.dumps(result(1.0, case={"name": AWKWARD})))
    status, _, err = command("schedule run s.toml")
    assert status == 1 and err == "labkit: hangs timed out, absent failed\n"
    assert [each.status for each in records(tmp_path / "reports")] == ["ok", "failed", "timed out"]
    assert not (tmp_path / "pid").exists() or is_gone(int((tmp_path / "pid").read_text()))

    write_schedule(path, *reports, {"notebook": "records.ipynb", "parameters.fail": True})
    (tmp_path / "row.json").write_text(json.dumps(result(1.5, case={"name": AWKWARD})))
    assert command("schedule run s.toml --only records")[0] == 1
    latest = records(tmp_path / "reports")[0]
    assert latest.folder.parent.name == latest.started_at[:10]
    assert {"report.html", "notebook.ipynb"} <= {file.name for file in latest.folder.iterdir()}
    index = (tmp_path / "reports/index.html").read_text()
    for words in ("timed out", "no notebook", "&lt;b&gt;why", "1.00 s → 1.50 s (+50.0%)"):
        assert words in index
    assert "<img" not in index
    log = records(tmp_path / "reports")[-1].folder / "log.txt"
    assert f'href="{log.relative_to(tmp_path / "reports")}"' in index
    assert "hangs: timed out" in log.read_text()
    # On a busy machine the kernel may not have reached the cell.
    assert hang in log.read_text() or not (tmp_path / "pid").exists()


def test_a_report_whose_results_failed_has_failed(command, tmp_path):
    write_notebook(tmp_path / "records.ipynb", "", RECORDS)
    write_schedule(tmp_path / "s.toml", {"notebook": "records.ipynb"})
    (tmp_path / "row.json").write_text(json.dumps(result(0, status="wrong", reason="it differs")))
    assert command("schedule run s.toml")[0] == 1
    (record,) = records(tmp_path / "reports")
    assert (record.status, record.failing) == ("failed", 1) and "it differs" in record.reason


def test_a_run_waits_for_its_device_and_does_not_pile_up(command, tmp_path):
    path = write_schedule(tmp_path / "s.toml", {"notebook": "matmul"})
    with locks.device("cuda:1", {}), subprocess.Popen([*LABKIT, "schedule", "run", path]) as first:
        try:
            wait_until(lambda: records(tmp_path / "reports"))
            assert command("schedule run s.toml")[0] == 0
            assert [each.status for each in records(tmp_path / "reports")] == ["skipped", "waiting"]
        finally:
            first.kill()
    write_schedule(
        path, {"notebook": "absent.ipynb", "device": "cuda:9"}, top="env.CUDA_VISIBLE_DEVICES = 0"
    )
    assert "there is no cuda:9" in command("schedule run s.toml")[1]
    assert "interrupted" in (tmp_path / "reports/index.html").read_text()


@pytest.mark.parametrize(
    ("other", "env", "overlaps"),
    [
        ("cuda:0", {}, True),
        ("cuda:1", {}, False),
        ("cuda:0", {"CUDA_VISIBLE_DEVICES": "1,0"}, False),
        ("cpu", {}, False),
        (None, {}, False),
    ],
)
def test_only_reports_on_two_named_gpus_overlap(other, env, overlaps):
    entered = threading.Event()

    def enter():
        with locks.device(other, env):
            entered.set()

    with locks.device("cuda:1", {}) as visible:
        (thread := threading.Thread(target=enter)).start()
        assert entered.wait(60 if overlaps else 0.1) == overlaps
    thread.join()
    assert entered.is_set() and visible == {"CUDA_VISIBLE_DEVICES": "1"}


TIMES = {
    "02:30": "30 2 * * *",
    "Monday - Friday at 2:30": "30 2 * * 1-5",
    "fri-sun 23:00": "0 23 * * 0,5-6",
    "weekends 06:00": "0 6 * * 0,6",
    "@weekly": "0 0 * * 0",
    "*/20 9-17 * jan-mar *": "*/20 9-17 * 1-3 *",
    "5/30 0 1,15 * tue": "5,35 0 1,15 * 2",
    "0 0 */2 * mon": "0 0 */2 * 1",
}


@pytest.mark.parametrize("typed", TIMES)
def test_cron_and_systemd_get_the_same_times(typed):
    when = Recurrence(typed)
    assert when.cron == TIMES[typed]
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    ask = ["systemd-analyze", "calendar", "--iterations=12", "--base-time=2027-01-01 00:00:30"]
    said = subprocess.check_output([*ask, *when.calendars()], text=True, env={"TZ": "UTC"})
    theirs = {line[-23:-4] for line in said.splitlines() if "Next elapse" in line or "Iter" in line}
    ours = CronSim(when.cron, datetime(2027, 1, 1, 0, 0, 30))
    assert sorted(theirs)[:12] == [str(next(ours)) for _ in range(12)]


def test_systemd_accepts_the_units(command, tmp_path):
    write_schedule(tmp_path / "s.toml", {"notebook": "matmul", "name": AWKWARD, "when": "02:30"})
    out = command("schedule systemd s.toml")[1]
    assert "OnCalendar=*-*-* 02:30:00" in out and sys.executable in out
    assert "100%% $$(touch pwned) \\\\ " in out
    if not shutil.which("systemd-analyze"):
        pytest.skip("needs systemd-analyze")
    command("schedule systemd s.toml -o units")
    verify = ["systemd-analyze", "verify", *(tmp_path / "units").iterdir()]
    done = subprocess.run(verify, capture_output=True, text=True)
    assert len(verify) == 4 and not done.returncode and "labkit" not in done.stderr


@pytest.mark.parametrize(
    ("reports", "cause"),
    [
        ([], r"\[\[report\]\]"),
        ([{"when": "02:30"}], "needs a notebook"),
        ([{"notebook": "a", "time": "02:30"}], "no setting 'time'; it takes notebook"),
        ([{"notebook": "a"}] * 2, "two reports are called 'a'"),
        ([{"notebook": "a", "name": "x\n* * * * * rm"}], "one line"),
        ([{"notebook": "a", "timeout": "soon"}], "timeout in report 1"),
        ([{"notebook": "a", "device": "H100"}], "device in report 1"),
        *(
            ([{"notebook": "a", "when": when}], "cannot read the time")
            for when in ("25:00", "2:30 pm", "0 0 30 2 *", "* * * * * rm", "0 0 L * *", "")
        ),
    ],
)
def test_a_wrong_schedule_says_why(tmp_path, reports, cause):
    with pytest.raises(ValueError, match=f"s.toml: .*{cause}"):
        read_schedule(write_schedule(tmp_path / "s.toml", *reports, top="title = 'a'"))


def test_a_status_of_the_first_format_is_read(tmp_path):
    (folder := tmp_path / "2026-12-26/023000-a").mkdir(parents=True)
    (folder / "status.json").write_text(
        '{"format": 1, "report": "a", "started_at": "2026-12-26T02:30:00.000+01:00", '
        '"status": "ok", "reason": "", "took_s": 9.5, "store": "s.sqlite", "runs": ["ab"], '
        '"suites": ["s"], "results": 2, "failing": 0, "compared": 2, '
        '"regressions": [["s: n=1, v", "A", "1.00 s → 1.50 s (+50.0%)"]]}'
    )
    (record,) = records(tmp_path)
    assert (record.runs, record.took_s, record.regressions[0][1]) == (["ab"], 9.5, "A")
