PYTHON ?= python3
BIN := .venv/bin
FLOORS := .venv-floors/bin
# An offline GPU host has only its own Python.
HOST_PYTHON ?= $(if $(wildcard $(BIN)/python),$(BIN)/python,$(PYTHON))
# One torch thread a test process, or they would fight over the cores.
TEST := OMP_NUM_THREADS=1 PYTEST_XDIST_AUTO_NUM_WORKERS=2
PYTEST := -m pytest -q -n auto -m "not verbs"
EMULATED := tests/emulator tests/kernels tests/kvcache tests/serving/test_flashinfer.py tests/test_docs.py \
	tests/serving/moe/test_cached_experts.py tests/serving/engine/test_counts.py \
	tests/bench/test_cascade_shapes.py
ON_FLOORS := tests/kernels/test_compile.py tests/kernels/moe/test_compile.py \
	tests/kernels/planning/test_schedule.py tests/kvcache/attention \
	tests/kvcache/test_graph.py tests/serving/hf tests/serving/engine/test_engine.py \
	tests/serving/moe/test_resident_experts.py tests/serving/moe/test_streamed_experts.py
# transformers 5.17 cannot draft with a sliding window even without slotwise.
NOT_ON_FLOORS := a_draft_model_that_gives_up_pages
STRICT_ON_FLOORS := tests/strict_cuda tests/kvcache/test_capture.py tests/kvcache/test_graph.py \
	tests/kvcache/attention/test_traffic.py tests/serving/engine/test_graph.py \
	tests/serving/moe/test_second_card.py tests/rdma/expert_cache
# Without a GPU, this release of torch is the small install.
TORCH := $(if $(wildcard /dev/nvidiactl),torch,torch==2.13.0)
ENGINES := sglang vllm
# An engine starts many processes, and each would otherwise compile all that it imports.
IN_ENGINE = $(TEST) PYTHONDONTWRITEBYTECODE= .venv-$*/bin/python -m pytest -q

.PHONY: run run-moe run-emulated test test-integration test-emulated test-strict test-servers
.PHONY: test-floors test-engines test-engines-ci
.PHONY: lint typecheck stress sweep counts bench figures gpu-check gpu-wheels

run: .venv/installed
	$(BIN)/slotwise generate --max-new-tokens 64 "Explain in two sentences why the sky is blue."

run-moe: .venv/installed
	$(BIN)/python -m bench.moe.granite

run-emulated: .venv/installed
	PYTHONPATH=. $(BIN)/python tests/emulator/check_model.py $(ARGS)

test: .venv/installed
	$(TEST) $(BIN)/python $(PYTEST) -m "not (verbs or hub or integration)"
	@echo "These tests were left out:"
	@echo "  make test-integration  downloads, other processes, compilers, long interpreted runs, RDMA"
	@echo "  make test-emulated     everything that runs FlashInfer, which needs nvcc or a GPU"
	@echo "  make test-engines      the plug-ins under the real vLLM and SGLang"
	@echo "  .ci/run                those, the strict device, the servers and the oldest libraries"

test-integration: .venv/installed
	@$(BIN)/python tests/link_pyverbs.py
	$(TEST) $(BIN)/python $(PYTEST) -m "(hub or integration) and not verbs"
	tests/run-verbs -q tests/rdma/client/test_experts.py tests/rdma/client/test_shards.py \
		tests/rdma/transport/test_verbs.py -k "not paused"

# The verbs tests that load torch, restart a process or wait on the fabric; Linux 6.1; a small install.
test-servers: .venv/installed
	tests/run-verbs -q tests/rdma/client/test_weights.py tests/rdma/client/test_damage.py \
		tests/rdma/transport/test_fabric.py tests/rdma/server/test_rescans.py tests/test_soft_roce.py \
		tests/rdma/client/test_experts.py::test_a_server_paused_and_killed_in_mid_read
	tests/run-verbs --stock -q tests/rdma/transport/test_verbs.py -k "kernel or write or upstream"
	tests/small-install

test-emulated: .venv/installed
	$(TEST) $(BIN)/python $(PYTEST) --emulated $(EMULATED) $(ARGS)

# The lists keep to three of FlashInfer's modules, since each takes a minute or two to build.
test-strict: .venv/installed
	$(TEST) $(BIN)/python $(PYTEST) --strict-cuda=cuda @tests/strict_cuda/on_cuda.txt
	$(TEST) $(BIN)/python $(PYTEST) --strict-cuda=cuda:1 @tests/strict_cuda/on_cuda_1.txt

# Only what meets the parts of torch, Triton, FlashInfer and transformers that change.
test-floors: .venv-floors/installed
	$(TEST) $(FLOORS)/python $(PYTEST) $(ON_FLOORS) -k "not $(NOT_ON_FLOORS)"
	$(TEST) $(FLOORS)/python $(PYTEST) --strict-cuda=cuda:1 $(STRICT_ON_FLOORS)

test-engines: $(ENGINES:%=test-engine-%)

test-engines-ci: $(ENGINES:%=ci-engine-%)

test-engine-%: .venv-%/installed
	$(IN_ENGINE) tests/engines/$* tests/engines/test_entry_points.py
	$(IN_ENGINE) --emulated tests/engines/test_replayed_step.py tests/engines/test_host_traffic.py \
		$(wildcard tests/engines/$*/test_replays.py)

ci-engine-%: .venv-%/installed
	$(IN_ENGINE) tests/engines/test_entry_points.py
	$(IN_ENGINE) -m ci tests/engines/$*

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
	$(BIN)/python -m pytest -q -m slow tests/kernels tests/kvcache tests/serving/moe \
		tests/serving/engine/test_counts.py
	$(BIN)/python -m pytest -q -m slow --emulated $(EMULATED)
	$(BIN)/python -m tests.stress.cache
	$(BIN)/python -m tests.stress.engine
	$(BIN)/python -m tests.stress.interrupts
	$(BIN)/python -m tests.stress.servers
	tests/run-verbs -q tests/serving/moe/test_verbs.py

sweep: .venv/installed
	$(BIN)/python -m tests.sweep $(ARGS)

counts: .venv/installed
	$(BIN)/python -m pytest -q --emulated --counts tests/kernels/test_counts.py \
		tests/kvcache/attention/test_cascade_counts.py tests/serving/engine/test_counts.py

bench: .venv/installed
	$(BIN)/python -m pytest -q -s --timeout 0 -m "not sweep" $(or $(ARGS),bench)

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

# The oldest releases that slotwise supports, which GPU hosts often have. That torch is a CUDA build
# of 5 GB, which also runs on a CPU. FlashInfer gets only the dependencies that its attention needs.
.venv-floors/installed: pyproject.toml tests/floors.txt
	$(PYTHON) -m venv .venv-floors
	$(FLOORS)/pip install -q -r tests/floors.txt
	$(FLOORS)/pip install -q --no-deps flashinfer-python==0.7.0.post1 apache-tvm-ffi==0.1.16 -e .
	touch $@

$(ENGINES:%=.venv-%/installed): .venv-%/installed: pyproject.toml tests/engines/install \
		$(wildcard tests/engines/*/*.txt)
	PYTHON=$(PYTHON) tests/engines/install $*
	touch $@
