"""What would run today's code under a commit's name is noted, even in a child that never ends."""

import json
import subprocess
import sys

PROGRAM = """
import json, os, runpy, subprocess, sys
from pathlib import Path
from subprocess import run
from labkit.bench.commits import redirection, watch
work, copy, scratch = (Path(each).resolve() for each in ("work", "copies/checkout", "copies"))
os.chdir(copy)
redirection.install(work, copy, scratch)
python, on_path = sys.executable, {"PATH": f"{copy}:{os.defpath}"}

def until_killed(code):
    command = [python, "-c", f"{code}; print(flush=True); input()"]
    with subprocess.Popen(command, stdin=-1, stdout=-1) as child:
        child.stdout.readline()
        child.kill()

def script(text, name="outer.sh"):
    path = copy / name
    path.write_text(f"#!/usr/bin/env sh\\n{text}")
    path.chmod(0o755)
    return path

found = {}
for line in json.loads(sys.argv[1]):
    (scratch / ".startup" / watch.STRAYS).write_text("")
    exec(line)
    found[line] = redirection.strays(scratch)[:1]
print(json.dumps(found))
"""
REPLACED = "it starts a Python without PYTHONPATH, which may run today's code"
IGNORED = "it starts a Python with -I, -E or -S, which may run today's code"
LINES = {
    "run([python, '-I', '-c', ''])": IGNORED,
    "run([python, '-X', 'utf8', '-uS', '-c', ''])": IGNORED,
    "os.system(f'{python} -E -c pass')": IGNORED,
    "run([python, '-c', ''], env={})": REPLACED,
    "run([python, '-c', ''], env=os.environ | {'PYTHONPATH': 'src'})": REPLACED,
    "run(f'PYTHONPATH=src {python} -c pass', shell=True)": REPLACED,
    "run([work / 'my tool'])": "it runs today's my tool",
    "run(['./my tool'], cwd=work)": "it runs today's my tool",
    "run(f'true && \"{work}/my tool\" 1', shell=True)": "it runs today's my tool",
    "run(['sh', work / 'job.sh'])": "it runs today's job.sh",
    "os.waitpid(os.posix_spawn(work / 'my tool', ['x'], {}), 0)": "it runs today's my tool",
    "runpy.run_path(str(work / 'part.py'))": "it loads today's part.py",
    "until_killed(f'import runpy; runpy.run_path(\"{work}/part.py\")')": "it loads today's part.py",
    "run([script(f'true\\n\"{work}/my tool\"')])": "it runs today's my tool",
    "run(['sh', script(f'{python} -I -c pass')])": IGNORED,
    "run([script(f'export PYTHONPATH=src\\n{python} -c pass')])": REPLACED,
    "run([script('sh $W/job.sh')], env={'W': str(work)})": "it runs today's job.sh",
    "script(f'sh {work}/job.sh', 'inner'); run([script('./inner')])": "it runs today's job.sh",
    "script(f'/bin/sh {work}/job.sh', 'mine'); run(['mine'], cwd='/', env=on_path)": (
        "it runs today's job.sh"
    ),
    # These run the commit's code, or nobody's.
    "run([python, '-u', 'part.py', '-I'])": "",
    "run(f'PYTHONPATH=src:$PYTHONPATH {python} -c pass', shell=True)": "",
    "run(['./my tool', work / 'weights.bin', work])": "",
    "run([script(f'# not {work}/job.sh\\n{python} part.py  # or python -I')])": "",
    "run([script('true || ./outer.sh')])": "",
    "run([script('sh $PWD/job.sh')], env={'PWD': str(work)})": "",
    "run([script('exit\\n' + chr(0))])": "",
    "run(['/bin/true'], env={})": "",
    "until_killed('import part')": "",
}


def test_each_way_out_of_the_checkout_is_noted(tmp_path):
    for folder in (tmp_path / "work", tmp_path / "copies/checkout"):
        folder.mkdir(parents=True)
        for name in ("my tool", "job.sh", "part.py", "weights.bin"):
            (folder / name).write_text("#!/bin/sh\n")
        (folder / "my tool").chmod(0o755)
    done = subprocess.run(
        [sys.executable, "-c", PROGRAM, json.dumps(list(LINES))],
        cwd=tmp_path,
        capture_output=True,
    )
    assert not done.stderr
    assert {line: "".join(found) for line, found in json.loads(done.stdout).items()} == LINES
