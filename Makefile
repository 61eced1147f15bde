PYTHON ?= python3
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
INSTALL = .venv/bin/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: run test lint

run: .venv/runtime
	.venv/bin/tokenyard serve '$(MODEL)' $(ARGS)

test: .venv/dev
	.venv/bin/pytest $(ARGS)

lint: .venv/dev
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/runtime: pyproject.toml constraints.txt
	@echo "Installing. The first time compiles llama.cpp, which takes about 10 minutes on 2 cores."
	test -x .venv/bin/pip || $(PYTHON) -m venv .venv
	$(INSTALL) .
	touch $@

.venv/dev: .venv/runtime
	$(INSTALL) '.[dev]'
	touch $@
