SHELL := /bin/bash
export PATH := $(PATH):$(HOME)/.cargo/bin
# The wheel's build sets these if they are unset. Cargo would see the change, and build all that depends on C again.
export CC CXX
# A checkout's router compiles sooner, and takes about half as much CPU time again. Wheels and images have level 3.
export CARGO_PROFILE_RELEASE_OPT_LEVEL ?= s
export CARGO_PROFILE_RELEASE_LTO ?= off

VENV ?= .venv
PORT ?= 3000
REPORT_DIR ?= build/gpu-report
BIN := $(VENV)/bin
INSTALL := $(BIN)/uv pip install --python $(BIN)/python
PYTHON ?= $(or $(wildcard $(BIN)/python),python3)
FROM_CHECKOUT := PYTHONPATH=server:common:$$PYTHONPATH $(PYTHON)
COMPILE_LOCK := $(BIN)/uv pip compile --quiet --universal --python-version 3.11 --no-annotate --no-header

CPP_SOURCES := $(wildcard server/csrc/*.cpp server/csrc/*/*.cpp server/csrc/*/*.h)
PROTOS := $(wildcard proto/graft_proto/*.proto)
# Python is installed in place, so only these need a rebuild. Folders are listed to notice removed files.
BUILD_INPUTS := pyproject.toml clients/python/pyproject.toml CMakeLists.txt server/csrc/CMakeLists.txt \
	$(CPP_SOURCES) $(PROTOS) $(wildcard router/Cargo.* router/build.rs) $(shell find router/src)

generate_proto = $(BIN)/python -m grpc_tools.protoc -Iproto \
	--plugin=protoc-gen-mypy=$(BIN)/protoc-gen-mypy --plugin=protoc-gen-mypy_grpc=$(BIN)/protoc-gen-mypy_grpc \
	$(foreach kind,python grpc_python mypy mypy_grpc,--$(kind)_out=$(1)) $(PROTOS)

# Lints and tests take an unoptimised build of the router, on the libraries that `install` compiled.
QUICK_BUILD := --release --locked --config profile.release.package.graft-router.opt-level=0
PYTEST := $(BIN)/python -m pytest --numprocesses logical --maxprocesses 4 --dist loadfile --no-loadscope-reorder
# Every part has some, and none waits for a time-out, starts several shards of a real model or needs Triton.
FAST_TESTS := common/tests launcher/tests store/tests/test_{cache,allowlist,released_cache}.py \
	server/tests/{kernels,text,worker} server/tests/models/test_{families,encoder}.py \
	integration-tests/api/test_{native_api,openai_api,tool_calls,access}.py \
	integration-tests/models/test_long_context.py integration-tests/project/test_doc_links.py

.PHONY: install run test test-fast test-docker test-install test-nodes test-arm test-targets test-gpu soak
.PHONY: bench families bench-gpu gpu-report lint lint-python lint-rust format proto docs lock tools

install: $(VENV)/graft.stamp

run: install
	@exec $(BIN)/graft --model-id HuggingFaceTB/SmolLM2-135M-Instruct --hostname 127.0.0.1 --port $(PORT) \
		> >($(BIN)/python examples/print_requests.py)

test: install $(VENV)/published-client.stamp
	cd router && cargo test $(QUICK_BUILD)
	$(PYTEST)

test-fast: install
	cd router && cargo test $(QUICK_BUILD)
	$(PYTEST) $(FAST_TESTS)

soak: install
	SOAK_FAULTS=20 SOAK_SECONDS_BETWEEN_FAULTS=20 $(BIN)/python -m pytest -s integration-tests/operations/test_soak.py

test-nodes: install
	ALL_NODE_SHAPES=1 $(BIN)/python -m pytest integration-tests/operations/test_nodes.py

test-arm: install
	$(BIN)/python -m pytest server/csrc/tests

# The base images are made here, so this needs no image registry.
test-docker: install
	scripts/make-base-images.sh
	docker build --network host --tag graft-test --build-arg DOCKER_LABEL=test --build-arg TORCH_BACKEND \
		--build-arg BASE_IMAGE=graft-test-debian --build-arg RUST_IMAGE=graft-test-rust .
	GRAFT_IMAGE=graft-test HAPROXY_IMAGE=graft-test-haproxy \
		$(BIN)/python -m pytest deploy/tests/test_image.py deploy/tests/test_compose.py

test-install: install
	$(BIN)/python -m pytest deploy/tests/test_install.py

bench: install
	$(BIN)/python -m benchmarks.serving graft build/bench/Graft.json --sweeps
	$(BIN)/python -m benchmarks.plots build/bench
	$(BIN)/python -m benchmarks.formats
	$(BIN)/python -m benchmarks.pooling embeddings
	$(BIN)/python -m benchmarks.pooling classifiers

# To go on after an interruption: make families FAMILIES_FLAGS=--resume
families: install
	HF_HUB_OFFLINE=1 $(BIN)/python -m benchmarks.families --table docs/reference/families.md $(FAMILIES_FLAGS)

test-targets: install
	TRITON_INTERPRET=0 $(BIN)/python server/tests/gpu/compile_kernels.py
	ALL_GPU_CASES=1 $(PYTEST) server/tests/gpu -k triton

# These three need no installation, and so no network and no Rust.
gpu-report:
	$(FROM_CHECKOUT) -m benchmarks.gpu.report $(REPORT_DIR) $(REPORT_FLAGS)

test-gpu:
	@$(FROM_CHECKOUT) -c 'import sys, torch; sys.exit(None if torch.cuda.is_available() else "This needs a GPU.")'
	$(FROM_CHECKOUT) -m pytest server/tests/gpu server/tests/kernels/test_sampling.py -k triton

bench-gpu:
	$(FROM_CHECKOUT) -m benchmarks.gpu

lint: lint-python lint-rust

lint-python: $(VENV)/dependencies.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CPP_SOURCES)
	$(BIN)/mypy
	PYTHONPATH=common:launcher:proto:server:store:tools $(BIN)/lint-imports --no-cache --no-logo
	fresh=$$(mktemp -d) && trap 'rm -r "$$fresh"' EXIT && $(call generate_proto,"$$fresh") && \
		for file in "$$fresh"/graft_proto/*; do \
			cmp "$$file" "proto/graft_proto/$${file##*/}" || { echo "Run 'make proto'."; exit 1; }; \
		done

lint-rust: $(VENV)/dependencies.stamp
	$(BIN)/python scripts/check_router_layers.py
	cd router && cargo fmt --check
	cd router && RUSTC_WORKSPACE_WRAPPER="$(CURDIR)/scripts/strict-clippy.sh" cargo build --all-targets $(QUICK_BUILD)

format: $(VENV)/dependencies.stamp
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP_SOURCES)
	cd router && cargo fmt

proto: $(VENV)/dependencies.stamp
	$(call generate_proto,proto)

docs: install
	$(BIN)/python -m graft_launcher.flag_docs > docs/reference/flags.md

# Keeps the locked versions where it can. To move them all: make lock LOCK_FLAGS=--upgrade
lock: | $(BIN)/uv
	$(COMPILE_LOCK) $(LOCK_FLAGS) pyproject.toml clients/python/pyproject.toml \
		--group build --group test --group lint -o requirements.lock
	$(COMPILE_LOCK) $(LOCK_FLAGS) --group published-client -o integration-tests/published-client.lock

tools:
	@scripts/check-tools.sh > /dev/null

$(BIN)/uv: | tools
	"$$(scripts/check-tools.sh)" -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --disable-pip-version-check "$$(grep '^uv==' requirements.lock)"

$(VENV)/dependencies.stamp: requirements.lock | $(BIN)/uv
	$(INSTALL) --compile-bytecode --requirements requirements.lock
	@touch $@

$(VENV)/graft.stamp: $(VENV)/dependencies.stamp $(BUILD_INPUTS)
	@echo "Building the router and the kernels. The first build takes a few minutes."
	SKBUILD_BUILD_DIR='build/{wheel_tag}' $(INSTALL) --no-build-isolation --no-deps --reinstall \
		--editable . --editable clients/python
	@touch $@

$(VENV)/published-client.stamp: integration-tests/published-client.lock | $(BIN)/uv
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(VENV)/published-client
	$(BIN)/uv pip install --quiet --python $(VENV)/published-client/bin/python --requirements $<
	@touch $@
