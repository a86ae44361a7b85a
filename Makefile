PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin

.PHONY: setup demo test lint bench-overhead bench-corpus bench-calibration

setup: .venv/.installed

# torch goes in first and pinned, so that no other package picks its version.
.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install --quiet torch==2.13.0
	"$(BIN)/pip" install --quiet --editable '.[dev]'
	touch $@

demo: setup
	cd examples/gpt && PATH="$(BIN):$$PATH" outpace optimize --time 280s -- python train.py

lint: setup
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

test: lint
	"$(BIN)/pytest" --numprocesses 2 --dist loadgroup

bench-overhead: setup
	"$(BIN)/python" benchmarks/overhead.py --memory

bench-corpus: setup
	"$(BIN)/python" benchmarks/corpus/run.py
	"$(BIN)/python" benchmarks/corpus/run.py --bf16

bench-calibration: setup
	"$(BIN)/python" benchmarks/calibration.py "$$(mktemp)" --quiet 30 --loaded 30 --planted 10
