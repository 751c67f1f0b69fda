import pytest
from repositories import Repo

from labkit import git
from labkit.bench.commits.repository import Repository


@pytest.fixture
def repo(tmp_path):
    return Repo(tmp_path / "a repo")


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(folder)): path.read_text() for path in paths}


@pytest.mark.parametrize("kind", ["plain", "sparse", "shallow", "blobless", "a second work tree"])
def test_a_checkout_has_the_commits_files_and_changes_nothing(repo, tmp_path, kind):
    repo.commit({"a.py": "0"})
    old = repo.commit({"a.py": "1", "deep/b.py": "1"})
    repo.commit({"a.py": "2", "deep/b.py": None, "c.py": "2"})
    root = repo.root if kind in ("plain", "sparse") else tmp_path / "other"
    if kind == "sparse":
        repo.git("sparse-checkout", "set", "nothing")
    elif kind == "a second work tree":
        repo.git("worktree", "add", "--quiet", root)
    elif kind != "plain":
        repo.git("config", "uploadpack.allowFilter", "true")
        option = "--depth=2" if kind == "shallow" else "--filter=blob:none"
        repo.git("clone", "--quiet", option, repo.root.as_uri(), root)
    before = repo.contents()
    Repository(root).check_out(old, copy := tmp_path / "copy")
    assert files_in(copy) == {"a.py": "1", "deep/b.py": "1"}
    assert git.ask(copy, "log", "-1", "--format=%H") == old and git.ancestry(copy, [old])
    assert repo.contents() == before


def test_a_submodule_is_checked_out_as_it_was(repo, tmp_path):
    inner = Repo(tmp_path / "inner")
    inner.commit({"kernel.cu": "old"})
    repo.git("submodule", "--quiet", "add", inner.root, "third party")
    old = repo.commit({})
    inner.commit({"kernel.cu": "new"})
    repo.git("submodule", "--quiet", "update", "--remote")
    Repository(repo.root).check_out(old, tmp_path / "copy")
    assert files_in(tmp_path / "copy/third party") == {"kernel.cu": "old"}


def test_from_inside_a_git_hook(repo, tmp_path, monkeypatch):
    old = repo.commit({"a.py": "1"})
    repo.commit({"a.py": "2"})
    before = repo.contents()
    monkeypatch.setenv("GIT_DIR", str(repo.root / ".git"))
    monkeypatch.setenv("GIT_INDEX_FILE", str(repo.root / ".git/index"))
    Repository(repo.root).check_out(old, tmp_path / "copy")
    assert files_in(tmp_path / "copy") == {"a.py": "1"} and repo.contents() == before


@pytest.mark.parametrize("ref", ["--all", "--output=x", "^main", "main..main", "", "a\0b", "$(id)"])
def test_a_name_stays_text(repo, ref):
    repo.commit({})
    with pytest.raises(ValueError, match="is no commit of the repository"):
        Repository(repo.root).commit(ref)


def test_a_commit_sorts_after_its_ancestors_whatever_their_dates(repo):
    days = "05", "05", "01", "09", "02"
    commits = [repo.commit({}, GIT_COMMITTER_DATE=f"2026-01-{day}T00:00:00Z") for day in days]
    keys = git.ancestry(repo.root, [*reversed(commits), "f" * 40, "--all"])
    assert sorted(keys, key=keys.get) == commits
