# Every target but gpu-check makes its own environment in $(VENV).
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
KERNEL_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test lint bench gpu-check

demo: $(VENV)/demo.installed
	$(BIN)/python -m qnorm_cuda demo

test: $(VENV)/test.installed
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist loadgroup
	$(BIN)/python -m pytest -q -n auto --maxprocesses 4 bench/ --benchmark-disable

lint: $(VENV)/lint.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/clang-format --dry-run --Werror $(KERNEL_FILES)

bench: $(VENV)/bench.installed
	$(BIN)/python -m pytest bench/ --benchmark-only

# Uses $(PYTHON) as it is, and needs no network.
gpu-check:
	$(PYTHON) -m bench.gpu_check $(FLAGS)

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The targets run the checkout's Python files, so only the kernels need a new install. They are
# built for this machine alone.
.PRECIOUS: $(VENV)/%.installed
$(VENV)/%.installed: pyproject.toml setup.py $(filter csrc/%,$(KERNEL_FILES)) | $(BIN)/python
	TORCH_CUDA_ARCH_LIST="$${TORCH_CUDA_ARCH_LIST:-native}" $(BIN)/python -m pip install ".[$*]"
	touch $@
