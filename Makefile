PYTHON ?= python3
BIN := .venv/bin

# Without cached bytecode, each start of vLLM takes minutes.
unexport PYTHONDONTWRITEBYTECODE

# vLLM would give each compiled model a Triton cache of its own, and so build its sampler anew for each.
export TRITON_CACHE_DIR ?= $(HOME)/.triton/cache

# With more threads, the two processes would fight for two cores.
test test-previous test-newest: export OMP_NUM_THREADS = 1
PARALLEL := --numprocesses 2 --dist worksteal
TEST_TOOLS := pytest pytest-xdist hypothesis hqq --editable . --editable dev/cpu-standins

.PHONY: demo test test-previous test-newest lint sanitize release-check

demo: .venv/installed
	$(BIN)/python dev/demo.py

test: lint
	$(BIN)/pytest $(PARALLEL)

# The plugin's tests on the older of the two supported vLLM releases, in an environment of their own.
test-previous: .venv/installed
	$(BIN)/uv venv --quiet --allow-existing .venv-previous
	$(BIN)/uv pip install --quiet --python .venv-previous vllm==0.35.0 $(TEST_TOOLS)
	.venv-previous/bin/pytest $(PARALLEL) tests/serving tests/methods tests/tools/test_doctor.py

# All tests on the newest releases, whatever our own pins and vLLM's say.
test-newest: .venv/installed
	$(BIN)/uv venv --quiet --allow-existing .venv-newest
	$(BIN)/uv pip install --quiet --python .venv-newest --upgrade vllm datasets backports.zstd lm-eval peft torchao $(TEST_TOOLS)
	$(BIN)/uv pip install --quiet --python .venv-newest --upgrade-package transformers transformers
	$(BIN)/uv pip freeze --python .venv-newest | grep -E '^(vllm|torch|transformers|peft)=='
	.venv-newest/bin/pytest $(PARALLEL)

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Needs a GPU. STEPS may name some of the steps. The results go to build/release-check.json.
release-check: .venv/installed
	$(BIN)/python benchmarks/release_check.py $(STEPS)

# Needs a GPU and the CUDA toolkit. Without torch's allocator, every tensor has bounds of its own.
# API errors are off because cuda-bindings probes for functions that the driver may lack.
sanitize: .venv/installed
	for tool in memcheck racecheck; do \
	  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
	    --report-api-errors no \
	    --kernel-name 'regex=mma_gemm|^(gather|unpack|prologue|column_scales|top_experts|sort_pairs|dispatch|gate|combine|write_tokens|attend_pages|merge_parts)' \
	    $(BIN)/python -m pytest -m gpu --cublas-in-float64 -k odd_shapes || exit; \
	done

.venv/installed: pyproject.toml dev/cpu-standins/pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[dev]" --editable dev/cpu-standins
	touch $@
