"""The one rule for what may travel untrusted: all that is neither code nor a pickle. Nothing here loads a file."""

from __future__ import annotations

import contextlib
import os
import pickletools
import re
import zipfile
from typing import BinaryIO

from p2psync._checkpoints import names
from p2psync._checkpoints.contents import Kind
from p2psync._checkpoints.formats import safetensors_file

ZIP = b"PK\x03\x04"
# A script with its interpreter, ELF and Mach-O.
_EXECUTABLE = (b"#!/", b"#! /", b"\x7fELF", b"\xcf\xfa\xed\xfe")
_PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
# The instructions by which a pickle gets hold of a function or runs one.
_CALLS = {"REDUCE", "INST", "OBJ", "NEWOBJ", "NEWOBJ_EX"}
_INSTRUCTIONS = {opcode.code.encode("latin-1"): opcode for opcode in pickletools.opcodes}
_LENGTH_BYTES = {-2: 1, -3: 4, -4: 4, -5: 8}  # by pickletools' code for how an argument tells its length
# Data that goes on looking like a pickle for this long is taken for one.
_MAX_STEPS = 100_000
_BLOCK_BYTES = 1 << 16


def kind_of(path: str, file: BinaryIO) -> Kind:
    """`CODE`, `PICKLE` or `DATA`."""
    file.seek(0)
    head = file.read(512)
    # Python runs the import lines of a text file that is named .pth, if it lies among its packages.
    site_hook = path.lower().endswith(".pth") and re.search(rb"(?m)^import[ \t]", head) and not head.startswith(ZIP)
    if names.is_code(path) or head.startswith(_EXECUTABLE) or site_hook:
        return Kind.CODE
    if head.startswith(ZIP):
        return _kind_of_archive(path, file)
    oldest_torch = head[257:262] == b"ustar" and names.is_torch_weights(path)  # a tar of pickles
    return Kind.PICKLE if names.is_pickle(path) or oldest_torch or _is_pickle(file) else Kind.DATA


def needs_trust(path: str, file: BinaryIO) -> bool:
    """The length that a safetensors file begins with may look like a pickle's first instructions."""
    if names.format_of(path) is names.Format.SAFETENSORS:
        with contextlib.suppress(ValueError):
            safetensors_file.read_header(file, file.seek(0, os.SEEK_END))
            return False
    return kind_of(path, file).needs_trust


def _kind_of_archive(path: str, file: BinaryIO) -> Kind:
    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.namelist()
    except (zipfile.BadZipFile, ValueError, OverflowError, NotImplementedError, OSError):
        return Kind.PICKLE  # torch may read what Python cannot
    if any(map(names.is_code, members)):  # such as TorchScript
        return Kind.CODE
    return Kind.PICKLE if any(map(names.is_pickle, members)) or names.is_torch_weights(path) else Kind.DATA


def _is_pickle(file: BinaryIO) -> bool:
    """Whether unpickling it would come to a call or to an end. The oldest protocols have no mark to go by."""
    size, depth, marks = file.seek(0, os.SEEK_END), 0, 0
    file.seek(0)
    marked = file.read(2) in _PICKLE_STARTS
    file.seek(0)
    for _ in range(_MAX_STEPS):
        if (opcode := _INSTRUCTIONS.get(file.read(1))) is None:
            return False
        takes, gives = opcode.stack_before, opcode.stack_after
        if pickletools.markobject in takes:
            if (marks := marks - 1) < 0:
                return False
        elif depth < len(takes):
            return False
        else:
            depth -= len(takes)
        depth += len(gives)  # never less than it truly is
        marks += opcode.name == "MARK"
        # Another pickle may follow the end of one, as in torch's older format.
        if opcode.name in _CALLS or (opcode.name == "STOP" and (marked or file.tell() == size)):
            return True
        if opcode.arg is not None and not _skip_argument(opcode, file, size):
            return False
        if marked and opcode.name in ("GLOBAL", "STACK_GLOBAL"):
            return True
    return True


def _skip_line(file: BinaryIO) -> bool:
    while (block := file.readline(_BLOCK_BYTES)) and not block.endswith(b"\n"):
        pass
    return bool(block)


def _skip_argument(opcode: pickletools.OpcodeInfo, file: BinaryIO, size: int) -> bool:
    assert opcode.arg is not None
    if (length := opcode.arg.n) == pickletools.UP_TO_NEWLINE:
        return _skip_line(file) and (opcode.name != "GLOBAL" or _skip_line(file))
    if length < 0:
        length = int.from_bytes(file.read(_LENGTH_BYTES[length]), "little")
    return file.tell() + length <= size and file.seek(length, os.SEEK_CUR) <= size
