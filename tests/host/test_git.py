import os

import pytest

from ipubench.host.git import GitError, git


def test_any_file_name_in_the_output_can_be_opened(tmp_path):
    names = {os.fsdecode(b"caf\xe9"), "two\r\nlines"}
    for name in names:
        (tmp_path / name).touch()
    git("init", folder=tmp_path)
    assert set(git("ls-files", "-z", "--others", folder=tmp_path).split("\0")[:-1]) == names


def test_extra_variables_reach_git():
    variables = {"GIT_AUTHOR_NAME": "Ada", "GIT_AUTHOR_EMAIL": "ada@example.com"}
    assert git("var", "GIT_AUTHOR_IDENT", variables=variables).startswith("Ada <ada@example.com>")


def test_a_failure_gives_its_cause(tmp_path, monkeypatch):
    git("init", folder=tmp_path)
    with pytest.raises(GitError, match="nowhere"):
        git("show", "nowhere", folder=tmp_path)
    with pytest.raises(GitError, match="exited with status 1"):
        git("config", "no.such-key", folder=tmp_path)
    with pytest.raises(GitError, match=r"could not start.*absent"):
        git("status", folder=tmp_path / "absent")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(GitError, match="git is not installed"):
        git("status")
