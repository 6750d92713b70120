"""Builds the extension, which needs a C++17 compiler and neither torch nor CUDA."""

from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

CSRC = Path("csrc")


def sources(*patterns: str) -> list[str]:
    return sorted(str(path) for pattern in patterns for path in CSRC.rglob(pattern))


class BuildWithKernelSource(build_ext):
    """Embeds the kernel's source for NVRTC, so that it always matches the binary that launches it."""

    def build_extension(self, ext: Extension) -> None:
        header = Path(self.build_temp, "kernel_source.h")
        header.parent.mkdir(parents=True, exist_ok=True)
        header.write_text(
            "".join(
                f'constexpr char {name}[] = R"source({(CSRC / file).read_text()})source";\n'
                for name, file in [("kPackCu", "pack.cu"), ("kPieceH", "piece.h")]
            )
        )
        ext.include_dirs.append(self.build_temp)
        super().build_extension(ext)


setup(
    cmdclass={"build_ext": BuildWithKernelSource},
    ext_modules=[
        Extension(
            "p2psync._native",
            sources=sources("*.cpp"),
            depends=sources("*.h", "*.cu"),
            include_dirs=[str(CSRC)],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            # A fused multiply-add would round differently on the processors that have one.
            extra_compile_args=["-std=c++17", "-O2", "-g0", "-ffp-contract=off", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["dl"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
