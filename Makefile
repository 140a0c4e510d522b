PYTHON ?= python3
BIN := .venv/bin
FLOORS := .venv-floors/bin
# An offline GPU host has only its own Python.
HOST_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
# One torch thread a test process, or they would fight over the cores.
TEST := OMP_NUM_THREADS=1 PYTEST_XDIST_AUTO_NUM_WORKERS=2
PYTEST := -m pytest -q -n auto -m "not verbs"
# Without a GPU, this release of torch is the small install.
TORCH := $(if $(wildcard /dev/nvidiactl),torch,torch==2.13.0)

.PHONY: run run-moe test test-floors lint typecheck stress bench figures gpu-check gpu-wheels

run: .venv/installed
	$(BIN)/slotwise generate --max-new-tokens 64 "Explain in two sentences why the sky is blue."

run-moe: .venv/installed
	$(BIN)/python -m bench.moe.granite

test: .venv/installed
	@$(BIN)/python tests/link_pyverbs.py
	$(TEST) $(BIN)/python $(PYTEST)
	tests/run-verbs -q

test-floors: .venv-floors/installed
	$(TEST) $(FLOORS)/python $(PYTEST)

lint: typecheck
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .

# mypy cannot follow an editable install, so it is shown the folders under the package's name.
typecheck: | .venv/installed
	@mkdir -p build/typing/slotwise
	@for part in kernels kvcache rdma serving; do ln -sfn ../../../$$part build/typing/slotwise/$$part; done
	cd build/typing && ../../$(BIN)/mypy --config-file ../../pyproject.toml \
		-p slotwise.kernels -p slotwise.kvcache -p slotwise.rdma -p slotwise.serving

stress: .venv/installed
	$(BIN)/python -m pytest -q -m slow tests/kernels
	$(BIN)/python -m tests.stress.cache
	$(BIN)/python -m tests.stress.engine
	$(BIN)/python -m tests.stress.servers

bench: .venv/installed
	$(BIN)/python -m pytest -q -s --timeout 0 bench

figures: .venv/installed
	$(BIN)/python -m bench.figures

gpu-check:
	$(HOST_PYTHON) -m bench.gpu_check $(ARGS)

gpu-wheels:
	$(HOST_PYTHON) -m bench.gpu_check --fetch-wheels 3.12

.venv/installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q $(TORCH)
	$(BIN)/pip install -q -e ".[dev]"
	$(BIN)/python tests/link_pyverbs.py
	touch $@

# The oldest releases that slotwise supports, which GPU hosts often have. That FlashInfer comes
# without its dependencies: beside a CPU-only torch, one of them makes its import fail.
.venv-floors/installed: pyproject.toml tests/floors.txt
	$(PYTHON) -m venv .venv-floors
	$(FLOORS)/pip install -q $(TORCH)
	$(FLOORS)/pip install -q -r tests/floors.txt
	$(FLOORS)/pip install -q --no-deps flashinfer-python==0.7.0.post1 apache-tvm-ffi==0.1.16 -e .
	touch $@
