PYTHON ?= python3
EXTRAS ?= cu13,slurm,dev
CHOSEN := -m "not slow and not environment and not integration"
BIN := .venv/bin
ORACLE := .venv/oracle
HOST :=# not the variable that some shells export
CUDA_12 := .venv/cuda12
NEWEST := .venv/newest
NAMED := .venv/named/alloclab
VLLM := .venv/vllm
VLLM_ENVIRONMENT := $(or $(ENVIRONMENT),$(VLLM)-0.36)
VLLM_OF_LOGS := $(or $(ENVIRONMENT),$(VLLM)-0.32.0)
ENVIRONMENT ?= $(CUDA_12)
LAYERS := .venv/layers
LAYER_NAMES := $(basename $(notdir $(wildcard tests/integrations/releases/*.txt)))
NATIVE := CMakeLists.txt $(wildcard */native/*)

.PHONY: run test test-slow test-all pytest lint install layers
.PHONY: environment-check newest-torch-check integrations-check vllm-check vllm-logs gpu-check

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
	$(BIN)/python -m pytest -n 2 --dist worksteal -m environment tests/probe/test_job_environment.py \
		tests/allocators/test_features.py --environment="$(ENVIRONMENT)" $(ARGS)

newest-torch-check:
	$(MAKE) --no-print-directory environment-check ENVIRONMENT=$(NEWEST)

layers: install $(LAYER_NAMES:%=$(LAYERS)/%/installed)

integrations-check: layers
	$(BIN)/python -m pytest -n 2 --dist worksteal -m integration tests/integrations $(ARGS)

vllm-check: install $(VLLM_ENVIRONMENT)
	$(BIN)/python -m pytest tests/integrations/test_vllm.py --environment="$(VLLM_ENVIRONMENT)" $(ARGS)

vllm-logs: install $(VLLM_OF_LOGS)
	$(BIN)/python -m pytest -s tests/integrations/test_vllm_logs.py --environment="$(VLLM_OF_LOGS)" $(ARGS)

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

# A layer is a venv that finds in .venv whatever it lacks, torch above all. pip changes nothing outside the layer.
# Accelerate comes first and by itself, so that its launcher is the layer's even if .venv has the same release.
$(LAYERS)/%/installed: tests/integrations/releases/%.txt | .venv/installed
	$(BIN)/python -m venv --clear --without-pip $(@D)
	realpath .venv/lib/python*/site-packages > $$(echo $(@D)/lib/python*/site-packages)/below.pth
	$(@D)/bin/python -m pip install --quiet --ignore-installed --no-deps --constraint $< accelerate
	$(@D)/bin/python -m pip install --quiet --no-warn-conflicts --requirement $<
	touch $@

# vLLM pins a torch of its own.
$(VLLM)-%: | .venv/installed
	$(BIN)/uv venv --quiet --python $(BIN)/python $@
	$(BIN)/uv pip install --quiet --no-cache --python $@ 'vllm==$*.*' || (rm -rf $@; false)

# docs/guides/real-gpu.md explains GPU_CUDA, WHEELS, HOST and PARTS.
gpu-check:
	python=$$($(PYTHON) tools/card_check/install.py $(if $(GPU_CUDA),--cuda $(GPU_CUDA)) \
		$(if $(WHEELS),--wheels "$(WHEELS)") $(if $(HOST),--host)) || exit 2; \
		"$$python" -m tools.card_check.gpu_check $(or $(PARTS),tests driver trials kernels formats)
