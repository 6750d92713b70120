"""Compiles the kernel with the NVRTC that torch's CUDA wheels bring, so that installing needs no toolkit."""

from __future__ import annotations

import ctypes
import functools
import sys
from pathlib import Path

import torch

from p2psync import _native


class NvrtcError(Exception):
    """NVRTC is missing, or cannot compile the kernel."""


@functools.cache
def compile_kernel(architecture: int) -> bytes:
    """The kernel for one compute capability, such as 90, as an image that the driver can load."""
    return Nvrtc(find_library()).compile(architecture)


def find_library() -> str:
    """The NVRTC of torch's CUDA release, whose output the driver must accept since it runs torch."""
    major = (torch.version.cuda or "").partition(".")[0]
    name = f"libnvrtc.so.{major}" if major else "libnvrtc.so"
    wheels = (path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/{name}"))
    return str(next(wheels, name))


class Nvrtc:
    def __init__(self, library: str) -> None:
        try:
            if Path(library).is_absolute():  # NVRTC opens this by name, and a wheel is on no search path
                for builtins in Path(library).parent.glob("libnvrtc-builtins.so.*"):
                    ctypes.CDLL(str(builtins))
            self._library = ctypes.CDLL(library)
        except OSError as error:
            raise NvrtcError(f"cannot load NVRTC: {error}") from None
        self._library.nvrtcGetErrorString.restype = ctypes.c_char_p

    def compile(self, architecture: int) -> bytes:
        """A cubin, or for a GPU newer than this NVRTC, PTX that the driver can finish."""
        target = max((known for known in self._architectures() if known <= architecture), default=None)
        if target is None:
            raise NvrtcError(f"this NVRTC no longer supports sm_{architecture}")
        prefix, output = ("sm", "CUBIN") if target == architecture else ("compute", "PTX")
        options = _strings("--std=c++17", f"--gpu-architecture={prefix}_{target}")

        program = ctypes.c_void_p()
        headers = (1, _strings(_native.PIECE_H), _strings("piece.h"))
        self._call("CreateProgram", ctypes.byref(program), _native.PACK_CU.encode(), b"pack.cu", *headers)
        try:
            if self._library.nvrtcCompileProgram(program, len(options), options):
                log = self._read(program, "ProgramLog").rstrip(b"\0\n").decode(errors="replace")
                raise NvrtcError(f"nvrtcCompileProgram failed: {log}")
            return self._read(program, output)
        finally:
            self._call("DestroyProgram", ctypes.byref(program))

    def _architectures(self) -> list[int]:
        count = ctypes.c_int()
        self._call("GetNumSupportedArchs", ctypes.byref(count))
        architectures = (ctypes.c_int * count.value)()
        self._call("GetSupportedArchs", architectures)
        return list(architectures)

    def _read(self, program: ctypes.c_void_p, output: str) -> bytes:
        size = ctypes.c_size_t()
        self._call(f"Get{output}Size", program, ctypes.byref(size))
        data = ctypes.create_string_buffer(size.value)
        self._call(f"Get{output}", program, data)
        return data.raw

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, f"nvrtc{name}", None)
        if function is None:
            raise NvrtcError(f"this NVRTC lacks nvrtc{name}")
        if result := function(*arguments):
            raise NvrtcError(f"nvrtc{name} failed with {self._library.nvrtcGetErrorString(result).decode()}")


def _strings(*texts: str) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * len(texts))(*(text.encode() for text in texts))
