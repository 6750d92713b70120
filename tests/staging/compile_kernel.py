"""Compiles the shipped kernel the way the library does: `python -m tests.staging.compile_kernel NVRTC`."""

import re
import sys

from p2psync._staging.nvrtc import Nvrtc

ARCHITECTURES = [75, 90, 120]
NOT_YET_INVENTED = 990
KERNELS = [b"p2psync_pack", b"p2psync_unpack"]


def main(library):
    compiler = Nvrtc(library)
    for architecture in ARCHITECTURES:
        cubin = compiler.compile(architecture)
        assert cubin.startswith(b"\x7fELF") and all(kernel in cubin for kernel in KERNELS)
        print(f"NVRTC: sm_{architecture}, {len(cubin):,} bytes")

    ptx = compiler.compile(NOT_YET_INVENTED)
    assert re.findall(rb"\.entry (\w+)", ptx) == KERNELS
    for body in ptx.split(b".entry")[1:]:
        for access in (b"ld", b"st"):
            assert re.search(rb"\b%b(\.global)?\.(v4\.[ub]32|v2\.[ub]64)" % access, body), "no 16-byte access"
    print("NVRTC: PTX for a newer GPU, with 16-byte accesses")


if __name__ == "__main__":
    main(sys.argv[1])
