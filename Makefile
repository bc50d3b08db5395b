PYTHON ?= python3
BIN := .venv/bin

.PHONY: install demo test lint gpu

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --editable '.[dev,graph,onnx]'
	$(BIN)/python -m pip install --no-deps learn2learn==0.2.0 gym cloudpickle -C--build-option=build_ext
	touch $@

demo: install
	$(BIN)/hdfa demo

test: install
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

gpu: install
	$(BIN)/pytest -q -m gpu tests/gpu
	$(BIN)/python -m benchmarks.cost.speed
