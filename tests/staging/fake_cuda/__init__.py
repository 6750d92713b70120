"""Two fake GPUs, for running the shipped extension on a machine that has none.

`driver` is the stand-in for libcuda, and `torch_shim` makes enough of torch work on it. Tests get both from
the fixtures in tests/staging/fixtures.py.
"""
