PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
# cuda where the driver lists a GPU, and otherwise cpu.
DEVICE := $(if $(shell nvidia-smi --list-gpus 2>/dev/null | grep '^GPU '),cuda,cpu)
ifeq ($(wildcard constraints-$(DEVICE).txt),)
$(error DEVICE is '$(DEVICE)': choose cpu or cuda)
endif
CONSTRAINTS = constraints.txt constraints-$(DEVICE).txt
INSTALL = .venv/bin/python -m pip install --quiet $(CONSTRAINTS:%=--constraint %) --editable
PROJECT_cpu = .
PROJECT_cuda = '.[cuda]'
# Without a GPU, vLLM is its CPU build, which has a venv of its own.
VLLM_VENV_cpu = .venv-vllm
VLLM_VENV_cuda = .venv

.PHONY: run test lint accept accept-fetch vllm-cpu vllm-cuda

run: .venv/runtime-$(DEVICE)
	.venv/bin/tokenyard serve '$(MODEL)' $(ARGS)

test: .venv/dev-$(DEVICE)
	.venv/bin/pytest $(ARGS)

lint: .venv/dev-$(DEVICE)
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

accept-fetch: vllm-$(DEVICE)
	$(VLLM_VENV_$(DEVICE))/bin/python -m tests.acceptance --fetch $(ARGS)

# It installs nothing, so that it needs no network.
accept:
	@test -x $(VLLM_VENV_$(DEVICE))/bin/pytest || { echo "Run make accept-fetch first." >&2; exit 1; }
	$(VLLM_VENV_$(DEVICE))/bin/python -m tests.acceptance $(ARGS)

vllm-cuda: .venv/dev-$(DEVICE)

vllm-cpu:
	PYTHON='$(PYTHON)' .ci/vllm-venv

.venv/runtime-$(DEVICE): pyproject.toml $(CONSTRAINTS)
	@echo "Installing. The first time compiles llama.cpp, which takes about 10 minutes on 2 cores."
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(INSTALL) $(PROJECT_$(DEVICE))
	touch $@

.venv/dev-$(DEVICE): .venv/runtime-$(DEVICE)
	$(INSTALL) '.[dev]'
	touch $@
