PYTHON ?= python3
BIN := .venv/bin

# Without cached bytecode, each start of vLLM takes minutes.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-oldest lint sanitize

demo: .venv/installed
	$(BIN)/python dev/demo.py

# With more threads, the two processes would fight for two cores.
test: lint
	OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist worksteal

# The tests of the plugin, on the oldest vLLM that it supports, in an environment of their own.
test-oldest: .venv/installed
	$(BIN)/uv venv --quiet --allow-existing .venv-oldest
	$(BIN)/uv pip install --quiet --python .venv-oldest vllm==0.26.0 pytest hypothesis hqq -e . -e dev/cpu-standins
	.venv-oldest/bin/pytest tests/methods --deselect tests/methods/test_server.py

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs a GPU and the CUDA toolkit. Without torch's allocator, every tensor has bounds of its own.
# API errors are off because cuda-bindings probes for functions that the driver may lack.
sanitize: .venv/installed
	for tool in memcheck racecheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    --report-api-errors no \
	    --kernel-name 'regex=mma_gemm|^(gather|unpack|prologue|column_scales|sort_pairs|dispatch|gate|combine)' \
	    $(BIN)/python -m pytest -m gpu --cublas-in-float64 -k odd_shapes || exit; \
	done

.venv/installed: pyproject.toml dev/cpu-standins/pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[dev]" --editable dev/cpu-standins
	touch $@
