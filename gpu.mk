# Included by the Makefile. Without a GPU this fails, where `make test` would skip.
.PHONY: test-gpu
test-gpu: setup
	P2PSYNC_REQUIRE_GPU=1 $(PYTHON) -m pytest -m gpu tests
	$(PYTHON) -m p2psync bench --device cuda
