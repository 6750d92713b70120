# Every target sets up what it needs in .venv. Only Python 3.11+ and a C++ compiler are assumed.
VENV ?= .venv
PYTHON ?= $(VENV)/bin/python
# The release that CI tests. Override it for another, or for a build that suits your GPU driver.
TORCH ?= torch==2.13.0
# Most of what is installed is never imported, so Python is left to compile the rest, and to keep the result.
PIP_INSTALL = $(PYTHON) -m pip install --quiet --no-compile
BUILT_FROM = pyproject.toml setup.py $(shell find csrc -type f)
unexport PYTHONDONTWRITEBYTECODE

.PHONY: test test-heavy setup setup-heavy demo wheel lint bench bench-targets soak fuzz

test: setup
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -m "not heavy" --numprocesses 3 --dist worksteal

# A file's tests share their processes, so each file goes to one worker. Reordered, the longest tests would come last.
test-heavy: setup setup-heavy
	OMP_NUM_THREADS=1 $(PYTHON) -m pytest -m heavy --numprocesses 3 --dist loadfile --no-loadscope-reorder

setup: $(VENV)/installed

$(VENV)/installed-torch:
	test -x $(PYTHON) || python3 -m venv $(VENV)
	$(PIP_INSTALL) "$(TORCH)"
	touch $@

$(VENV)/installed-demo: $(BUILT_FROM) | $(VENV)/installed-torch
	$(PIP_INSTALL) --editable . transformers
	touch $@

$(VENV)/installed: $(BUILT_FROM) | $(VENV)/installed-torch
	$(PIP_INSTALL) --editable ".[test,lint,bench]"
	touch $(VENV)/installed-demo
	@# It pins a hivemind from before 1.1.12, so it cannot be in an extra.
	$(PIP_INSTALL) --no-deps lightning-hivemind==0.1.0
	@# It needs an older protobuf than hivemind does, so only the processes that use it put this folder on their path.
	$(PIP_INSTALL) --upgrade --target $(VENV)/torchft --no-deps torchft==0.2.0
	$(PIP_INSTALL) --upgrade --target $(VENV)/torchft --no-warn-conflicts opentelemetry-exporter-otlp-proto-http==1.39.1
	touch $@

# What only the tests marked `heavy` need.
setup-heavy: $(VENV)/installed-heavy

$(VENV)/installed-heavy: | $(VENV)/installed
	$(PIP_INSTALL) "$(TORCH)" accelerate bitsandbytes==0.50.2 torchao==0.18.0 torchdata==0.11.0 \
		einops hjson ninja py-cpuinfo wheel
	@# It has no wheel. Built beside the packages above, it compiles nothing.
	DS_ACCELERATOR=cpu $(PIP_INSTALL) --no-build-isolation deepspeed==0.20.3
	touch $@

demo: $(VENV)/installed-demo
	$(PYTHON) examples/demo.py

# A manylinux wheel in dist/, for systems at least as new as this one. cibuildwheel makes them for older ones.
wheel: setup
	rm -rf build/wheel
	$(PYTHON) -m build --no-isolation --outdir build/wheel
	PATH="$(abspath $(VENV))/bin:$$PATH" $(PYTHON) -m auditwheel repair --wheel-dir dist build/wheel/*.whl

lint: setup
	$(PYTHON) -m ruff check
	$(PYTHON) -m ruff format --check
	$(PYTHON) -m mypy
	$(VENV)/bin/lint-imports

bench: setup
	$(PYTHON) -m bench.scoreboard
	$(PYTHON) -m bench dist-link dist-lossy --runs 1

bench-targets: setup
	$(PYTHON) -m bench

soak: setup
	OMP_NUM_THREADS=1 $(PYTHON) -m tests.soak
	OMP_NUM_THREADS=1 $(PYTHON) -m tests.soak.job

fuzz: setup
	OMP_NUM_THREADS=1 $(PYTHON) -m tests.fuzz -max_total_time=300
	FUZZ_RUNS=300000 PATH="$(abspath $(VENV))/bin:$$PATH" .ci/native

include gpu.mk
