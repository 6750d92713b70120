import sys
import types

from p2psync._cli.console import tell


def test_a_message_is_one_write_so_that_ranks_on_one_terminal_do_not_mix_their_lines(monkeypatch):
    writes = []
    monkeypatch.setattr(sys, "stderr", types.SimpleNamespace(write=writes.append, flush=lambda: None))
    tell("Starting rank 0 of 2.")
    assert [text for text in writes if text] == ["p2psync: Starting rank 0 of 2.\n"]
