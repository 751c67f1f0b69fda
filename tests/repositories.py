"""Real git repositories for tests, and a quick way to start the processes that measure them."""

import importlib
import multiprocessing
import os
import subprocess

import torch

from labkit import processes


class Repo:
    def __init__(self, root):
        self.root = root
        root.mkdir(exist_ok=True)
        self.git("init", "--quiet", "--initial-branch=main")

    def git(self, *arguments, **variables):
        who = "-c", "user.name=Test", "-c", "user.email=test@example.com"
        command = "git", *who, "-c", "protocol.file.allow=always", *map(str, arguments)
        options = {"cwd": self.root, "env": os.environ | variables}
        return subprocess.check_output(command, text=True, **options).strip()

    def write(self, files):
        """None removes a file."""
        for name, text in files.items():
            (path := self.root / name).parent.mkdir(parents=True, exist_ok=True)
            path.unlink() if text is None else path.write_text(text)

    def commit(self, files, subject="A change", **variables):
        self.write(files)
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "-m", subject, **variables)
        return self.git("rev-parse", "HEAD")

    def contents(self):
        """Of every file, git's own too."""
        files = (path for path in self.root.rglob("*") if path.is_file())
        return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def fork_in_place_of_starting(monkeypatch):
    """A fork is a process of its own too, and need not spend seconds on importing torch."""
    if not torch.cuda.is_available():  # CUDA does not survive a fork
        monkeypatch.setattr(processes, "start", _Forked)


class _Forked:
    def __init__(self, module, *arguments, env, pass_fds):
        def main():
            os.environ.update(env)
            # Nor do OpenMP's threads.
            torch.set_num_threads(1)
            torch.get_num_threads = lambda: 1
            importlib.import_module("labkit.bench.isolation.serialize").set_torch_settings = id
            importlib.import_module(module).main(*map(str, arguments))

        self._process = multiprocessing.get_context("fork").Process(target=main)
        self._process.start()
        self.pid, self.kill, self.wait = self._process.pid, self._process.kill, self._process.join

    def poll(self):
        return self._process.exitcode

    returncode = property(poll)
