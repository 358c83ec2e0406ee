"""The released files stay as they were written."""

import shutil
import subprocess

import pytest

from released import generate, stores
from released.stories.erasures import SECRET


def test_no_file_was_changed_added_or_lost(release):
    assert stores.checksums(release) == (release / stores.CHECKSUMS).read_text()


def test_the_files_are_small_and_hold_nothing_erased(release):
    files = [file for file in release.rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) < 3_000_000
    for file in files:
        if file.name != "answers.jsonl":  # It has the question of whether search finds the word.
            content = file.read_bytes()
            assert SECRET.encode() not in content and SECRET.encode().hex().encode() not in content


@pytest.mark.skipif(not shutil.which("git"), reason="git is not installed")
def test_git_neither_ignores_nor_converts_a_file_whatever_its_settings(release, tmp_path):
    def git(*arguments):
        subprocess.run(["git", "-c", "core.autocrlf=true", *arguments], check=True, cwd=clone)

    shutil.copytree(release, (clone := tmp_path / "clone") / "released" / release.name)
    for name in (".gitattributes", ".gitignore"):
        shutil.copy(stores.HOME / name, clone / "released")
    (clone / ".gitattributes").write_text("* text eol=crlf\n")
    (clone / ".gitignore").write_text("*.db\n*.sql\n*.jsonl\nledger/\n")
    git("init", "--quiet")
    git("add", ".")
    git("checkout-index", "--all", f"--prefix={tmp_path}/out/")
    assert stores.checksums(tmp_path / "out" / "released" / release.name) == stores.checksums(
        release
    )


def test_the_generator_does_not_replace_a_release_unless_forced(monkeypatch, tmp_path):
    monkeypatch.setattr(stores, "HOME", tmp_path)
    (tmp_path / "format-1").mkdir()
    with pytest.raises(SystemExit, match=r"format-1 exists.*--force"):
        generate.main(["format-1"])
    assert list((tmp_path / "format-1").iterdir()) == []
