PYTHON ?= python3
TEST_EXTRAS ?= dev,report
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: demo test test-slow lint gpu-report

demo: .venv/has-report,onnx
	$(BIN)/layertime time -model prototxt/caffenet.prototxt -iterations 3

test: .venv/has-$(TEST_EXTRAS)
	$(PYTEST) -m "not slow"

test-slow: .venv/has-$(TEST_EXTRAS)
	$(PYTEST) -m slow

lint: .venv/has-$(TEST_EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/python tools/size.py
	$(BIN)/mypy

# It installs nothing, and so uses the Python that has CuPy already.
gpu-report:
	$(PYTHON) benchmarks/gpu_report.py $(ARGS)

.venv/has-%: setup.cfg
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q $(PIP_FLAGS) -e ".[$*]"
	touch $@
