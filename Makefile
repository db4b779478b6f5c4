PYTHON ?= python3
EXTRAS ?= cu13,slurm,dev
CHOSEN := -m "not slow and not environment"
BIN := .venv/bin
ORACLE := .venv/oracle
HOST :=# not the variable that some shells export
CUDA_12 := .venv/cuda12
NEWEST := .venv/newest
NAMED := .venv/named/alloclab
ENVIRONMENT ?= $(CUDA_12)
NATIVE := CMakeLists.txt $(wildcard */native/*)

.PHONY: run test test-slow test-all pytest lint install environment-check newest-torch-check gpu-check

run: install
	$(BIN)/python run.py $(or $(ARGS),allocator=rmm chunk=128)

# Side by side, since pyright uses one core.
test: install $(ORACLE)
	$(MAKE) --no-print-directory -j2 lint pytest

test-slow:
	$(MAKE) --no-print-directory pytest CHOSEN='-m slow'

test-all:
	$(MAKE) --no-print-directory test CHOSEN=

environment-check: install $(ENVIRONMENT)
	$(BIN)/python -m pytest -n 2 --dist worksteal tests/probe/test_job_environment.py --environment="$(ENVIRONMENT)" $(ARGS)

newest-torch-check:
	$(MAKE) --no-print-directory environment-check ENVIRONMENT=$(NEWEST)

pytest: install $(ORACLE)
	$(BIN)/python -m pytest -n 2 --dist worksteal $(CHOSEN) $(ARGS)

lint: install $(NAMED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/pyright

install: .venv/installed

$(BIN)/python:
	@$(PYTHON) -c 'import sys; (3, 11) <= sys.version_info[:2] <= (3, 13) or sys.exit("alloclab needs Python 3.11 to 3.13: try make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv

# An editable install also puts the folder above this one on the path, where a job could import the user's other projects.
.venv/installed: pyproject.toml $(NATIVE) | $(BIN)/python
	$(BIN)/python -m pip install --editable '.[$(EXTRAS)]'
	sed -i '\|^/|d' .venv/lib/python*/site-packages/*alloclab*.pth
	touch $@

# tools/ imports the folders by their installed name, which pyright cannot learn from an editable install.
$(NAMED): | $(BIN)/python
	mkdir -p $@
	ln -sr allocators devices experiments probe runtime traces trials $@

# RMM 26.4 has its whole pool in its headers, so tests can build it against the virtual GPU.
$(ORACLE): | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-deps --target $@.partial --upgrade \
		'librmm-cu13==26.4.*' 'rapids-logger==0.2.*' 'nvidia-cuda-runtime==13.0.*' 'nvidia-cuda-crt==13.0.*'
	mv $@.partial $@

$(CUDA_12): | $(BIN)/python
	$(BIN)/python -m venv $@
	$@/bin/python -m pip install --quiet 'torch==2.8.*' || (rm -rf $@; false)

# What `uv tool install` and `uv add torch` give a user today.
$(NEWEST): | .venv/installed
	$(BIN)/uv venv --quiet --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --no-cache --python $@ torch || (rm -rf $@; false)

# docs/guides/real-gpu.md explains GPU_CUDA, WHEELS, HOST and PARTS.
gpu-check:
	python=$$($(PYTHON) tools/card_check/install.py $(if $(GPU_CUDA),--cuda $(GPU_CUDA)) \
		$(if $(WHEELS),--wheels "$(WHEELS)") $(if $(HOST),--host)) || exit 2; \
		"$$python" -m tools.card_check.gpu_check $(or $(PARTS),tests trials kernels formats)
