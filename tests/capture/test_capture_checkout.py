"""The header says when a trace was recorded, and from which commit."""

import os
import subprocess
import sys
from datetime import datetime, timedelta, timezone

import pytest

import capture
from capture import checkout
from capture.checkout import checkout_of, checkout_of_running_job

UNKNOWN = {"commit": None, "is_dirty": None}


def git(folder, *arguments, **environment):
    command = ["git", "-c", "user.name=Test", "-c", "user.email=test@example.com", *arguments]
    return subprocess.check_output(command, cwd=folder, env=os.environ | environment, text=True).strip()


def commit(folder, text="", **environment):
    folder.mkdir(exist_ok=True)
    (folder / "train.py").write_text(text)
    git(folder, "init", "-q", "-b", "secret-branch")
    git(folder, "add", "train.py")
    git(folder, "commit", "-q", "-m", "secret message", **environment)
    return git(folder, "rev-parse", "HEAD")


@pytest.fixture(autouse=True)
def _outside_any_checkout(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.setattr(sys.modules["__main__"], "__file__", str(tmp_path / "train.py"), raising=False)
    checkout_of_running_job.cache_clear()
    yield
    checkout_of_running_job.cache_clear()


def test_the_command_records_the_time_and_the_commit_that_the_job_started_from(tmp_path, run, result):
    first = commit(tmp_path)
    began = datetime.now(timezone.utc).replace(microsecond=0)
    run("""
        from tests.capture.test_capture_checkout import commit
        import pathlib
        commit(pathlib.Path(), "later")
        for _ in range(6):
            model(x)
    """)
    facts = result().facts
    assert git(tmp_path, "rev-parse", "HEAD") != first
    assert (facts["commit"], facts["is_dirty"]) == (first, False)
    assert "secret" not in result().text
    recorded = datetime.strptime(facts["recorded_at"], "%Y-%m-%dT%H:%M:%S%z")
    assert recorded.utcoffset() == timedelta(0)
    assert began <= recorded <= datetime.now(timezone.utc)


def test_a_window_records_the_commit(tmp_path, net, x, read):
    head = commit(tmp_path)
    (tmp_path / "train.py").write_text("changed")
    facts = read(capture.trace(lambda: net(x), tmp_path, warmup=1)).facts
    assert (facts["commit"], facts["is_dirty"]) == (head, True)


def test_a_window_that_opens_after_another_checkout_takes_the_earlier_commit(tmp_path):
    first = commit(tmp_path, GIT_COMMITTER_DATE="1700000000 +0000")
    commit(tmp_path, "later", GIT_COMMITTER_DATE="1700007200 +0000")
    assert checkout_of_running_job(1700003600.5) == {"commit": first, "is_dirty": None}


def test_the_scripts_checkout_comes_before_the_working_folders(tmp_path, monkeypatch):
    own, working, installed = (commit(tmp_path / name, name) for name in ("own", "working", "site-packages"))
    (tmp_path / "loose.py").touch()
    monkeypatch.chdir(tmp_path / "working")
    monkeypatch.setenv("GIT_DIR", str(tmp_path / "site-packages" / ".git"))
    assert len({own, working, installed}) == 3
    assert checkout_of("../own/train.py")["commit"] == own
    assert checkout_of("../loose.py")["commit"] == working
    assert checkout_of("../site-packages/train.py")["commit"] == working


def test_a_touched_or_untracked_file_is_no_change_and_the_index_stays(tmp_path):
    head = commit(tmp_path)
    (tmp_path / "notes.txt").touch()
    os.utime(tmp_path / "train.py", (1, 1))
    index = (tmp_path / ".git" / "index").read_bytes()
    assert checkout_of("train.py") == {"commit": head, "is_dirty": False}
    assert (tmp_path / ".git" / "index").read_bytes() == index


def test_without_a_checkout_a_commit_or_git_it_is_unknown_and_nothing_is_said(tmp_path, monkeypatch, capfd):
    assert checkout_of(None) == UNKNOWN
    git(tmp_path, "init", "-q", "-b", "main")
    assert checkout_of(None) == UNKNOWN
    commit(tmp_path)
    capfd.readouterr()
    monkeypatch.setenv("PATH", str(tmp_path))
    assert checkout_of(None) == UNKNOWN
    assert capfd.readouterr() == ("", "")


def test_a_git_that_hangs_is_given_up(tmp_path, monkeypatch):
    (tmp_path / "git").write_text('#!/bin/sh\ncase "$*" in *status*) exec sleep 600;; esac\necho abc\n')
    (tmp_path / "git").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(checkout, "_TIME_LIMIT_S", 1.0)
    assert checkout_of(None) == {"commit": "abc", "is_dirty": None}


@pytest.mark.skipif(sys.platform != "linux", reason="needs SIGCHLD")
def test_a_job_that_reaps_children_hears_only_of_its_own(tmp_path, python):
    head = commit(tmp_path)
    done = python(
        "-c",
        "import os, signal, time\n"
        "from capture.checkout import _children_unnoticed, checkout_of_running_job\n"
        "signal.signal(signal.SIGCHLD, lambda *_: print('reaped', os.wait()[1] >> 8))\n"
        "print(checkout_of_running_job(time.time())['commit'])\n"
        "with _children_unnoticed():\n"
        "    child = os.fork() or os._exit(7)\n"
        "    os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)\n",
    )
    assert done.stdout.splitlines() == [head, "reaped 7"]
