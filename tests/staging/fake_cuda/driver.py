"""Builds and controls the fake driver."""

import ctypes
import hashlib
import os
import shlex
import subprocess
from ctypes import POINTER, c_bool, c_char_p, c_int, c_long, c_uint64, c_void_p
from pathlib import Path

HERE = Path(__file__).parent
ROOT = HERE.parents[2]
CSRC = ROOT / "csrc"

OUT_OF_MEMORY = 2
ILLEGAL_ADDRESS = 700

SIGNATURES = {
    "fake_allocate": (c_void_p, c_int, c_uint64, POINTER(c_void_p)),
    "fake_calls": (c_long, c_char_p),
    "fake_complaints": (c_char_p,),
    "fake_corrupt_copies": (None,),
    "fake_create_stream": (c_void_p, c_int),
    "fake_free": (None, c_void_p),
    "fake_limit_pinning": (None, c_uint64),
    "fake_open_handles": (c_long,),
    "fake_plant": (None, c_char_p, c_long, c_int, c_bool),
    "fake_queue_copy": (None, c_int, c_void_p, c_void_p, c_void_p, c_uint64),
    "fake_reset": (None,),
    "fake_start_capture": (None, c_void_p),
    "fake_synchronize": (None, c_int, c_void_p),
    "fake_unfinished": (c_long,),
}


def build():
    """The library's path. It is compiled, with CXX and CXXFLAGS, only when they or its sources change."""
    sources = sorted(HERE.glob("*.cpp"))
    inputs = [*sources, HERE / "machine.h", CSRC / "piece.h", CSRC / "pack.cu", CSRC / "cuda/driver.h"]
    command = shlex.split(f"{os.environ.get('CXX', 'c++')} -O1 {os.environ.get('CXXFLAGS', '')}")
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, inputs)) + repr(command).encode()).hexdigest()
    library = ROOT / "build" / f"fake-cuda-{digest[:12]}.so"
    if not library.exists():
        library.parent.mkdir(exist_ok=True)
        partial = library.with_suffix(f".{os.getpid()}")  # test processes may race to build it
        options = ["-std=c++17", "-shared", "-fPIC", f"-I{CSRC}", "-o", partial]
        subprocess.run([*command, *options, *sources], check=True)
        partial.replace(library)
    return library


class FakeDriver:
    def __init__(self):
        self.path = str(build())
        self.library = ctypes.CDLL(self.path)
        for name, (result, *parameters) in SIGNATURES.items():
            function = getattr(self.library, name)
            function.restype, function.argtypes = result, parameters
        self.library.fake_reset()

    def fail(self, call, result=ILLEGAL_ADDRESS, *, from_call=1):
        """Make a driver function fail, from its `from_call`th call from now on."""
        self.library.fake_plant(call.encode(), from_call, result, False)

    def interrupt(self, call):
        """Press Ctrl-C during the next call to a driver function."""
        self.library.fake_plant(call.encode(), 1, 0, True)

    def limit_pinning(self, largest):
        self.library.fake_limit_pinning(largest)

    def corrupt_copies(self):
        self.library.fake_corrupt_copies()

    def start_capture(self, stream):
        self.library.fake_start_capture(stream.cuda_stream)

    def calls(self, call):
        return self.library.fake_calls(call.encode())

    @property
    def waits(self):
        """How often anything has waited for one of torch's streams."""
        return self.calls("waits")

    @property
    def unfinished(self):
        """How much work the extension has queued and not waited for."""
        return self.library.fake_unfinished()

    @property
    def open_handles(self):
        """Contexts, streams, events, modules and pinned blocks that have not been released."""
        return self.library.fake_open_handles()

    @property
    def complaints(self):
        return self.library.fake_complaints().decode().splitlines()
