"""What a file that is being built blames on its disk."""

import errno

import pytest

from p2psync import SyncError
from p2psync._store.files.root import Root
from p2psync._store.files.store import StagedFile


@pytest.mark.parametrize(
    ("error", "seen"), [(OSError(errno.EIO, "I/O error"), SyncError), (TimeoutError("an alarm"), TimeoutError)]
)
def test_what_a_signal_handler_raises_is_not_taken_for_a_fault_of_the_disk(tmp_path, error, seen):
    with pytest.raises(seen), StagedFile(Root(tmp_path), "file", 1, is_new=True).explaining():
        raise error
