"""Notes at once when a process runs today's code, or starts one that nothing would redirect.

Like `imports`, it is copied into every child's start, so it imports nothing of labkit's.
"""

import os
import re
import sys
import sysconfig
from collections.abc import Callable, Mapping
from typing import Any

STRAYS = "strays"  # the file of reasons, a line each
CODE_SUFFIXES = {
    ".py", ".pyc", ".so", ".pyd", ".dll", ".dylib", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu",
    ".cuh", ".hip", ".ptx", ".cubin", ".sh",
}  # fmt: skip
_SHELL_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s;&|()<>])+"""
# Python's options before the script, up to one of those that make it skip `sitecustomize`.
_DEAF_PYTHON = r"(?:-[WX] ?\S+ |-[bBdiOPqsuvx]+ )*-[bBdiOPqsuvx]*[IES]"


class Watch:
    """`folder` is the one on PYTHONPATH that redirects children."""

    def __init__(self, folder: str, work_tree: str, is_todays: Callable[[str], bool]) -> None:
        self._folder, self._work_tree, self._is_todays = folder, work_tree, is_todays

    def install(self) -> None:
        handlers: dict[str, Callable[..., None]] = {
            "exec": lambda code: self._loaded(getattr(code, "co_filename", None)),
            "import": lambda module, file, *_: self._loaded(file),
            "ctypes.dlopen": self._loaded,
            "subprocess.Popen": self._started,
            "os.system": lambda command: self._started("sh", ["sh", "-c", command], None, None),
            "os.exec": lambda path, words, env: self._started(path, words, None, env),
            "os.posix_spawn": lambda path, words, env: self._started(path, words, None, env),
        }

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in handlers:
                handlers[event](*arguments)

        sys.addaudithook(hook)

    def _loaded(self, file: Any, verb: str = "loads") -> None:
        path = os.fsdecode(file) if isinstance(file, str | bytes | os.PathLike) else ""
        # An environment in the repository has programs too, and they are no commit's.
        is_installed = os.path.dirname(path) == sysconfig.get_path("scripts")
        if os.path.isabs(path) and not is_installed and self._is_todays(path):
            self._note(f"it {verb} today's {os.path.relpath(path, self._work_tree)}")

    def _started(
        self, program: Any, arguments: Any, cwd: Any, env: Mapping[Any, Any] | None
    ) -> None:
        given = [arguments] if isinstance(arguments, str | bytes) else arguments
        words = [os.fsdecode(word) for word in given]
        if words[1:2] == ["-c"] and words[0].endswith("sh"):
            words = [re.sub("[\"']", "", w) for w in re.findall(_SHELL_WORD, " ".join(words[2:3]))]
        folder = os.path.abspath(os.fsdecode(cwd or "."))
        for path in (os.path.join(folder, word) for word in (str(program), *words)):
            is_code = os.path.splitext(path)[1] in CODE_SUFFIXES or os.access(path, os.X_OK)
            if is_code and os.path.isfile(path):
                self._loaded(path, "runs")

        environment = os.environ if env is None else env
        paths = os.fsdecode(environment.get("PYTHONPATH") or "")
        for index, word in enumerate(words):
            if word.startswith("PYTHONPATH=") and not re.search(r"\$\{?PYTHONPATH", word):
                paths = word
            elif re.fullmatch(r"python[\d.]*(\.exe)?", os.path.basename(word)):
                if self._folder not in paths:
                    self._note("it starts a Python without PYTHONPATH, which may run today's code")
                elif re.match(_DEAF_PYTHON, " ".join(words[index + 1 :])):
                    self._note("it starts a Python with -I, -E or -S, which may run today's code")

    def _note(self, reason: str) -> None:
        with open(os.path.join(self._folder, STRAYS), "ab") as record:
            record.write(os.fsencode(reason) + b"\n")
