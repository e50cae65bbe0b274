PYTHON ?= python3
FREE_THREADED_PYTHON ?= python3.14t
TEST_EXTRAS ?= dev,report
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)
PYTEST := $(BIN)/python -m pytest -q -n 2 --dist worksteal

.PHONY: demo test test-slow test-free-threaded lint gpu-report

demo: .venv/has-report,onnx
	$(BIN)/layertime time -model prototxt/caffenet.prototxt -iterations 3

test: .venv/has-$(TEST_EXTRAS)
	$(PYTEST) -m "not slow"

test-slow: .venv/has-$(TEST_EXTRAS)
	$(PYTEST) -m slow

test-free-threaded: .venv-free-threaded/ready
	.venv-free-threaded/bin/python -m pytest -q -n 2 --dist worksteal tests/backends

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

.venv-free-threaded/ready: setup.cfg
	$(FREE_THREADED_PYTHON) -m venv .venv-free-threaded
	.venv-free-threaded/bin/python -m pip install -q -e . hypothesis pytest pytest-xdist
	.venv-free-threaded/bin/python -c "import layertime.api, sys; assert not sys._is_gil_enabled()"
	touch $@
