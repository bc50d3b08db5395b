PYTHON ?= python3
BIN := .venv/bin
LEARN2LEARN := --no-deps learn2learn==0.2.0 gym cloudpickle -C--build-option=build_ext
FLOORS := .cache/floors

.PHONY: install demo test lint floors gpu full-scale results

install: .venv/.installed

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --upgrade pip
	$(BIN)/python -m pip install --editable '.[dev,graph,onnx]'
	$(BIN)/python -m pip install $(LEARN2LEARN)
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

# The tests, on the oldest version of each dependency that pyproject.toml allows.
floors:
	$(PYTHON) -m venv --clear $(FLOORS)
	$(FLOORS)/bin/python -m pip install --quiet --upgrade pip uv
	$(FLOORS)/bin/uv pip install --python $(FLOORS) --resolution lowest-direct --editable '.[dev,graph,onnx]'
	$(FLOORS)/bin/python -m pip install $(LEARN2LEARN)
	OMP_NUM_THREADS=1 $(FLOORS)/bin/pytest -q -n 2 --dist loadfile

# The timings run even if a test fails, so that one visit to a GPU tells as much as it can.
gpu: install
	@$(BIN)/python -c 'import torch; raise SystemExit(0 if torch.cuda.is_available() else "PyTorch finds no CUDA GPU.")'
	$(BIN)/pytest -q -n 4 -m gpu tests/gpu; status=$$?; $(BIN)/python -m benchmarks.cost.gpu && exit $$status

# The published CELLS from pixels, JOBS at a time, as in CELLS="cifar100,B50-S5 cifar-fs".
full-scale: install
	$(BIN)/python -m benchmarks.published.overview '$(DATA)' --scale full --only '$(CELLS)' --jobs $(or $(JOBS),6)

# Writes the result PAGES again, or all of them. After a kill, finished runs are not repeated.
results: install
	$(BIN)/python -m benchmarks $(if $(DATA),'$(DATA)' $(PAGES))
