"""Builds the extension, which needs a C++17 compiler and neither torch nor CUDA."""

from pathlib import Path

from setuptools import Extension, setup

CSRC = Path("csrc")


def sources(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in CSRC.rglob(pattern))


setup(
    ext_modules=[
        Extension(
            "p2psync._staging._native",
            sources=sources("*.cpp"),
            depends=sources("*.h", "*.cu"),
            include_dirs=[str(CSRC)],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-std=c++17", "-O2", "-g0", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
