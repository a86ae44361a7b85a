"""The debug log has what Outpace went on from, and no secrets."""

import pytest

from outpace.diagnose.missing import unless_it_fails
from outpace.journal.store import open_journal


def test_a_part_that_fails_leaves_its_traceback_without_secrets(tmp_path, monkeypatch, capsys):
    secret = "a-very-" + "private-value"
    monkeypatch.setenv("SERVICE_TOKEN", secret)
    with open_journal(tmp_path, exclusive=True), unless_it_fails("the rewrite `sdpa`", []):
        raise KeyError(secret)
    text = (tmp_path / ".outpace/debug.log").read_text()
    assert "the rewrite `sdpa` failed\nTraceback" in text
    assert "KeyError: '[redacted]'" in text
    assert capsys.readouterr().err == ""


def test_an_error_that_ends_a_command_is_logged(tmp_path):
    with pytest.raises(ZeroDivisionError), open_journal(tmp_path, exclusive=True):
        raise ZeroDivisionError
    assert "ZeroDivisionError" in (tmp_path / ".outpace/debug.log").read_text()


def test_a_command_that_only_reads_writes_no_log(tmp_path):
    with open_journal(tmp_path, exclusive=False):
        pass
    assert list(tmp_path.iterdir()) == []
