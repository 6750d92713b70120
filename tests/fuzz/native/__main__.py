"""`python -m tests.fuzz.native [libFuzzer's flags]`: the C++ codec under the sanitizers, guided by coverage.

It then plants a fault that only guidance can find, and fails unless the fuzzer does. A file as an argument replays it.
"""

import importlib.util
import random
import re
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CSRC = HERE.parents[2] / "csrc"
CODEC = CSRC / "codec"
# atheris brings libFuzzer, so this needs no clang.
LIBFUZZER = Path(importlib.util.find_spec("atheris").origin).parents[1] / "libclang_rt.fuzzer_no_main.a"
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
COVERAGE = "-fsanitize-coverage=trace-pc,trace-cmp"
WRAPPED = ("pc", "cmp4", "cmp8", "const_cmp4", "const_cmp8")  # by coverage.cpp

# Chance alone would take 2^64 tries.
BEFORE = "  std::copy_n(base, shape.count * shape.width, chunk);\n"
PLANTED = "if (size >= 8 && element<8>(changes, 0) == 0x5EC2E7A1B16FA017) chunk[-1] = 0;"


def compile_to(folder, source, *flags):
    target = folder / f"{source.stem}.o"
    subprocess.run(["c++", "-std=c++17", "-O1", "-g1", f"-I{CSRC}", *flags, "-c", source, "-o", target], check=True)


def link(folder):
    flags = [*SANITIZERS, "-pthread", *(f"-Wl,--wrap=__sanitizer_cov_trace_{name}" for name in WRAPPED)]
    subprocess.run(["c++", *sorted(folder.glob("*.o")), LIBFUZZER, *flags, "-o", folder / "fuzzer"], check=True)
    return [folder / "fuzzer", "-seed=1", "-max_len=1024", "-timeout=20"]


def seed(corpus):
    """Enough changes to be coded by exponent, which short inputs would take long to grow to."""
    corpus.mkdir()
    for width in (1, 2):
        changes = bytes(random.Random(width).choices(range(1, 5), k=400))
        (corpus / str(width)).write_bytes(bytes([1 | width << 2 | 1 << 4, 252]) + changes)
    return corpus


def main(folder, flags):
    compile_to(folder, HERE / "coverage.cpp")
    compile_to(folder, HERE / "codec.cpp", "-fsanitize=address")
    for kernels in ("portable.cpp", "vectorised.cpp"):  # they take the same way whatever the data
        compile_to(folder, CODEC / kernels, "-fsanitize=address")
    for parser in ("by_exponent.cpp", "dense.cpp", "sparse.cpp"):
        compile_to(folder, CODEC / parser, *SANITIZERS, COVERAGE)
    command = [*link(folder), f"-artifact_prefix={tempfile.gettempdir()}/p2psync-native-", *flags]
    if any(not flag.startswith("-") for flag in flags):
        return subprocess.run(command).returncode
    result = subprocess.run([*command, seed(folder / "corpus")], stderr=subprocess.PIPE, text=True, errors="replace")
    if result.returncode:
        return result.stderr[-8000:]
    edges = re.findall(r"cov: (\d+)", result.stderr)
    print(f"The native codec: {result.stderr.splitlines()[-1]}, and {edges[0]} edges grew to {edges[-1]}.")
    if int(edges[-1]) <= int(edges[0]):
        return "The fuzzer reached no new code, so coverage does not guide it."

    text = (CODEC / "sparse.cpp").read_text()
    assert text.count(BEFORE) == 1, "the place for the planted fault has changed"
    (planted := folder / "sparse.cpp").write_text(text.replace(BEFORE, PLANTED + BEFORE))
    compile_to(folder, planted, "-O0", "-fsanitize=address", COVERAGE)
    command = [
        *link(folder),
        f"-artifact_prefix={folder}/",
        "-runs=500000",
        "-max_len=16",
        "-len_control=0",
        "-print_final_stats=1",
    ]
    log = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace").stderr
    if "heap-buffer-overflow" not in log:
        return "The fuzzer missed the planted fault, so comparisons do not guide it."
    print(f"It found the planted fault after {re.search(r'executed_units: ([0-9]+)', log)[1]} runs.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="p2psync-fuzz-") as scratch:
        sys.exit(main(Path(scratch), sys.argv[1:]))
