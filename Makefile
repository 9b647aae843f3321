PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := $(BIN)/pytest -n 2 --dist loadfile
# These start many processes or search the heap, which takes twice as long once the other tests have
# imported their libraries. So they run apart.
SLOW_TESTS := tests/cli tests/heap tests/analysis/diagnosis tests/capture/test_folding.py tests/libraries/test_buffers.py
C_SOURCES := $(shell find gpudebug -name '*.[ch]')
BENCHMARKS := $(filter-out harness __init__,$(basename $(notdir $(wildcard benchmarks/*.py))))

# CuPy's extra for the driver at hand; empty with no GPU.
CUDA := $(shell nvidia-smi 2>/dev/null | sed -n 's/.*CUDA Version: \(1[23]\).*/\1/p')
GPU_EXTRA := $(if $(CUDA),[cuda$(CUDA)])
# The tests use the real CuPy and RMM wheels with or without a GPU.
TEST_CUDA := $(or $(CUDA),13)

.PHONY: demo lab test test-examples test-gpu test-sanitizers test-matrix test-suites lint bench notebooks clean

demo: $(VENV)/installed  ## trace a small workload, on the GPU if there is one
	$(BIN)/gpudebug demo

lab: $(VENV)/installed  ## open the tour in JupyterLab
	$(BIN)/pip install -q -r binder/requirements.txt
	$(BIN)/jupyter lab --allow-root notebooks/tour.ipynb

test: $(VENV)/dev  ## what needs no GPU, but for the browser and the long tests
	$(BIN)/python -m compileall -q gpudebug tests/support  # hundreds of processes import them
	$(PYTEST) $(or $(ARGS),-m "not examples and not browser" $(addprefix --ignore ,$(SLOW_TESTS)))

test-examples: $(VENV)/dev  ## the browser, the notebooks, other libraries' docstrings, a built wheel, and other long runs
	$(PYTEST) -m "examples or browser" $(ARGS)
	$(if $(ARGS),,$(PYTEST) -m "not examples" $(SLOW_TESTS))

test-gpu: $(VENV)/dev  ## the CuPy, RMM and PyTorch tests on a real device
	GPUDEBUG_TEST_GPU=1 $(BIN)/pytest -m "cupy or gpu" $(ARGS)

test-sanitizers: $(VENV)/dev  ## the tests of the C modules under AddressSanitizer and UBSan
	$(BIN)/python -m tests.sanitizers $(ARGS)

test-matrix: $(VENV)/dev  ## the built wheel in clean environments
	$(BIN)/python -m tests.matrix $(ARGS)

test-suites: $(VENV)/dev  ## what tracing changes in NumPy's, SciPy's and pandas' own tests
	$(BIN)/python -m tests.suites $(ARGS)

lint: $(VENV)/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	CFLAGS=-Werror $(BIN)/python setup.py -q build_ext --force -b build/lint -t build/lint

bench: $(VENV)/dev
	for name in $(BENCHMARKS); do $(BIN)/python -m benchmarks.$$name || exit; done

notebooks: $(VENV)/dev
	PATH="$(abspath $(BIN)):$$PATH" python notebooks/execute.py

clean:
	rm -rf $(VENV) build dist *.egg-info
	find gpudebug -name '*.so' -delete

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q 'pip>=25.1'

$(VENV)/installed: pyproject.toml setup.py $(C_SOURCES) | $(BIN)/pip
	$(BIN)/pip install -q -e '.$(GPU_EXTRA)'
	touch $@

$(VENV)/dev: $(VENV)/installed
	$(BIN)/pip install -q --group dev -e '.[cuda$(TEST_CUDA),rmm-cuda$(TEST_CUDA),torch,dask]'
	touch $@
