PYTHON ?= python3
TEST_EXTRAS ?= dev,report
BIN := .venv/$(if $(filter Windows_NT,$(OS)),Scripts,bin)

.PHONY: demo test lint

demo: .venv/has-report,onnx
	$(BIN)/layertime time -model prototxt/caffenet.prototxt -iterations 3

test: .venv/has-$(TEST_EXTRAS)
	$(BIN)/python -m pytest -q -n 2 --dist worksteal

lint: .venv/has-$(TEST_EXTRAS)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

.venv/has-%: setup.cfg
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q $(PIP_FLAGS) -e ".[$*]"
	touch $@
