"""An archive's claims about its sizes cost no memory."""

import contextlib
import io
import struct
import tracemalloc
import zipfile

import torch

from p2psync._checkpoints.formats import torch_file


def test_a_byte_order_that_claims_a_gigabyte_is_not_given_one(tmp_path):
    torch.save(torch.eye(3), saved := io.BytesIO())
    data = bytearray(saved.getvalue())
    entry = data.rindex(b"PK\x01\x02", 0, data.rindex(b"/byteorder"))
    struct.pack_into("<II", data, entry + 20, 1 << 30, 1 << 30)  # its two sizes in the directory
    (path := tmp_path / "forged.pt").write_bytes(data)
    tracemalloc.start()
    try:
        with path.open("rb") as file, contextlib.suppress(zipfile.BadZipFile):
            torch_file._can_be_mapped(file)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()
