"""Notes at once when a process runs today's code, or starts one that nothing would redirect.

Like `imports`, it is copied into every child's start, so it imports nothing of labkit's.
"""

import os
import re
import string
import sys
import sysconfig
from collections.abc import Callable, Iterator, Mapping
from typing import Any

STRAYS = "strays"  # the file of reasons, a line each
CODE_SUFFIXES = {
    ".py", ".pyc", ".so", ".pyd", ".dll", ".dylib", ".c", ".cc", ".cpp", ".h", ".hpp", ".cu",
    ".cuh", ".hip", ".ptx", ".cubin", ".sh",
}  # fmt: skip
_SHELL_WORD = r"""(?:"[^"]*"|'[^']*'|[^\s;&|()<>])+"""
_SHEBANG_BYTES = 256  # as much of a first line as Linux reads
# Python's options before the script, up to one of those that make it skip `sitecustomize`.
_DEAF_PYTHON = r"(?:-[WX] ?\S+ |-[bBdiOPqsuvx]+ )*-[bBdiOPqsuvx]*[IES]"


class Watch:
    """`folder` is the one on PYTHONPATH that redirects children."""

    def __init__(
        self, folder: str, work_tree: str, checkout: str, is_todays: Callable[[str], bool]
    ) -> None:
        self._folder, self._work_tree, self._is_todays = folder, work_tree, is_todays
        self._checkout = os.path.join(checkout, "")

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
            words = _shell_words(" ".join(words[2:3]))
        folder = os.path.abspath(os.fsdecode(cwd or "."))
        environment = os.environ if env is None else env
        homes = [folder, *(e for e in os.get_exec_path(env) if self._is_the_commits(e))]
        words = list(self._with_scripts(words, homes, set()))
        for word in (str(program), *words):
            # A shell sets PWD anew, and the inherited one still names the work tree.
            expanded = string.Template(word).safe_substitute(environment, PWD=folder)
            if os.path.isfile(path := os.path.join(folder, expanded)) and (
                os.path.splitext(path)[1] in CODE_SUFFIXES or os.access(path, os.X_OK)
            ):
                self._loaded(path, "runs")

        paths = os.fsdecode(environment.get("PYTHONPATH") or "")
        for index, word in enumerate(words):
            if word.startswith("PYTHONPATH=") and not re.search(r"\$\{?PYTHONPATH", word):
                paths = word
            elif re.fullmatch(r"python[\d.]*(\.exe)?", os.path.basename(word)):
                if self._folder not in paths:
                    self._note("it starts a Python without PYTHONPATH, which may run today's code")
                elif re.match(_DEAF_PYTHON, " ".join(words[index + 1 :])):
                    self._note("it starts a Python with -I, -E or -S, which may run today's code")

    def _with_scripts(self, words: list[str], homes: list[str], seen: set[str]) -> Iterator[str]:
        """A shell has no audit hook, so the commit's scripts are read in where they are named."""
        for word in words:
            yield word
            for path in (os.path.normpath(os.path.join(home, word)) for home in homes):
                if self._is_the_commits(path) and path not in seen and os.path.isfile(path):
                    seen.add(path)
                    yield from self._with_scripts(_script_words(path), homes, seen)

    def _is_the_commits(self, path: str) -> bool:
        return os.path.join(path, "").startswith(self._checkout)

    def _note(self, reason: str) -> None:
        with open(os.path.join(self._folder, STRAYS), "ab") as record:
            record.write(os.fsencode(reason) + b"\n")


def _shell_words(text: str) -> list[str]:
    words = re.findall(f"#.*|{_SHELL_WORD}", text)
    return [re.sub("[\"']", "", word) for word in words if not word.startswith("#")]


def _script_words(path: str) -> list[str]:
    """None, unless it is a shell script."""
    if not (path.endswith(".sh") or os.access(path, os.X_OK)):
        return []
    with open(path, "rb") as file:
        first = file.readline(_SHEBANG_BYTES)
        is_script = path.endswith(".sh") or re.match(rb"#!.*[/ ](ba|da|k|z)?sh\b", first)
        return _shell_words(os.fsdecode(first + file.read())) if is_script else []
