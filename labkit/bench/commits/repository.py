"""The user's git repository: its commits by name and by range, and copies of their files."""

import shutil
from pathlib import Path

from labkit import git
from labkit.errors import InputError

_SUBMODULE_MODE = "160000"
# Each of these would leave files out of a checkout, or write beside the user's own index.
_PLAIN = "core.sparseCheckout=false", "core.splitIndex=false", "core.fsmonitor=false"


class Repository:
    def __init__(self, root: Path) -> None:
        self.root = root

    @classmethod
    def around(cls, file: Path) -> "Repository | None":
        """The one that holds the file, or else the working directory."""
        for folder in (file.resolve().parent, None):
            if root := git.ask(folder, "rev-parse", "--show-toplevel"):
                return cls(Path(root).resolve())
        return None

    def find(self, ref: str) -> str | None:
        options = "--verify", "--quiet", "--end-of-options"
        found = git.ask(self.root, "rev-parse", *options, f"{ref}^{{commit}}")
        return found if found and found.isalnum() else None  # `^main` would give a negated one

    def commit(self, ref: str) -> str:
        if (found := self.find(ref)) is None:
            is_shallow = git.ask(self.root, "rev-parse", "--is-shallow-repository") == "true"
            advice = ": this clone is shallow, so run `git fetch --unshallow`" if is_shallow else ""
            raise InputError(f"{ref!r} is no commit of the repository {self.root}{advice}")
        return found

    def line(self, after: str, last: str) -> list[str]:
        """The commits `after..last` along first parents, oldest first."""
        options = "--first-parent", "--reverse"
        return git.run(self.root, "rev-list", *options, last, f"^{after}", "--").split()

    def parents(self, commit: str) -> list[str]:
        return git.run(self.root, "rev-parse", f"{commit}^@").split()

    def is_ancestor(self, commit: str, of: str) -> bool:
        return not self.line(of, commit)

    def subject(self, commit: str) -> str:
        options = "-1", "--no-show-signature", "--format=%s"
        return git.run(self.root, "log", *options, commit, "--")

    def title(self, commit: str) -> str:
        return f"{git.short(commit)} {self.subject(commit)}"

    def check_out(self, commit: str, folder: Path) -> None:
        """Into a new repository that borrows this one's objects.

        `git worktree` would register the folder here, and a killed run would leave that behind.
        """
        hash_kind = git.run(self.root, "rev-parse", "--show-object-format")
        git.run(None, "init", "--quiet", "--template=", f"--object-format={hash_kind}", folder)
        own = folder / ".git"
        (own / "objects/info/alternates").write_bytes(bytes(self._git_path("objects")) + b"\n")
        (own / "HEAD").write_text(f"{commit}\n")
        if (shallow := self._git_path("shallow")).exists():
            shutil.copy(shallow, own)
        # From this repository, whose filters and remotes know where large or missing files are.
        settings = [word for setting in _PLAIN for word in ("-c", setting)]
        command = "read-tree", "-u", "--reset", "--no-recurse-submodules", commit
        places = f"--git-dir={self._git_path('.')}", f"--work-tree={folder}"
        git.run(folder, *settings, *places, *command, GIT_INDEX_FILE=str(own / "index"))
        for entry in git.run(folder, "ls-files", "--stage", "-z").split("\0"):
            if entry.startswith(_SUBMODULE_MODE):
                facts, path = entry.split("\t", 1)
                if (self.root / path / ".git").exists():
                    Repository(self.root / path).check_out(facts.split()[1], folder / path)

    def _git_path(self, name: str) -> Path:
        return (self.root / git.run(self.root, "rev-parse", "--git-path", name)).resolve()
