# Cargo picks features by what it is asked to build. Every target here asks for the whole workspace with its
# dev-dependencies (which --examples brings in), so that no crate is compiled twice.
CARGO_FLAGS := --workspace --locked
BIN := $(or $(CARGO_TARGET_DIR),target)/debug
PYTHON_BIN := .lab/python/bin
LINTER_BIN := .lab/linters/bin
SCRIPTS = $(shell grep -rlE '^.!/(usr/)?bin/(env )?(ba)?sh' .ci hack src)
AS_ROOT = $(if $(filter 0,$(shell id -u)),,sudo env "PATH=$$PATH" $(if $(LAB_TIMEOUT),LAB_TIMEOUT=$(LAB_TIMEOUT)))
# Two real-cluster scenarios need packages and images that the others do not.
CLUSTER_EXTRAS = $(if $(filter 3 upgrade,$(or $(SCENARIOS),3)),upgrade) \
	$(if $(filter 5 self-hosted,$(or $(SCENARIOS),5)),managers $(BIN)/capve)

.PHONY: help build setup check lint lint-rust test test-faults test-guest test-cluster test-proxmoxer test-transcripts test-install
.PHONY: test-adopt test-image test-up test-upgrade bench bench-cluster churn crds recordings templates release image demo demo-cluster demo-down

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-15s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build capve, pve-sim and the lab for debugging
	cargo build $(CARGO_FLAGS) --bins --examples

setup: ## Put etcd, Kubernetes and Cluster API in .lab/
	@hack/setup

check: lint-rust ## The quick round before a commit: the Rust's lints, the unit tests and the docs
	cargo test $(CARGO_FLAGS) --lib
	cargo test $(CARGO_FLAGS) --test offline -- generated:: manual:: stored:: corpus::

lint-rust:
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- --deny warnings
	cargo build $(CARGO_FLAGS) --bin capve-layers --examples && $(BIN)/capve-layers

lint: lint-rust ## Check the Rust, its imports and dependencies, the scripts and the workflows
	shellcheck --external-sources --source-path=SCRIPTDIR $(SCRIPTS)
	@hack/setup-linters
	$(LINTER_BIN)/cargo-deny $(CARGO_FLAGS) check licenses bans sources
	$(LINTER_BIN)/actionlint
	@hack/setup-python
	$(PYTHON_BIN)/ruff check --no-cache hack
	$(PYTHON_BIN)/mypy --strict --cache-dir=.lab/mypy hack/pve-sim/proxmoxer_check.py

test: setup ## Run the unit, offline, fault and end-to-end tests
	cargo test $(CARGO_FLAGS) --no-fail-fast

test-faults: ## Run 10,000 random schedules of faults; SCHEDULES and FIRST_SEED choose others
	@cargo test --locked --release --test faults -- --ignored --nocapture --quiet full_sweep

test-upgrade: setup build ## Let the released capve begin machines, and today's finish them
	RELEASED_CAPVE=$$(hack/build-released) && export RELEASED_CAPVE && \
	  cargo test $(CARGO_FLAGS) --test e2e -- --ignored upgrade::

test-adopt: setup build ## Stop `capve adopt` after each of its steps in turn, and undo it from there
	cargo test $(CARGO_FLAGS) --test e2e -- --ignored adopt::

test-guest: setup ## Boot real guests under QEMU; GUEST_SUITE=bookworm for cloud-init 22
	@hack/guest/build-image $(GUEST_SUITE)
	LAB_TIMEOUT=$${LAB_TIMEOUT:-900} cargo test $(CARGO_FLAGS) --test e2e -- --ignored --test-threads=2 guest

test-cluster: setup build ## Bring up real Kubernetes clusters in containers, as root; SCENARIOS picks some
	@$(AS_ROOT) hack/cluster/setup $(CLUSTER_EXTRAS)
	@$(AS_ROOT) $(BIN)/capve-cluster test $(SCENARIOS)

test-up: setup build ## Make, change and delete real clusters with capve up and capve down, as root
	@$(AS_ROOT) hack/cluster/setup
	@$(AS_ROOT) $(BIN)/capve-cluster up

recordings: setup build ## Let real machines fail, as root, and record them in tests/corpus; FAULTS picks some
	@$(AS_ROOT) hack/cluster/setup
	@$(AS_ROOT) $(BIN)/capve-cluster record $(FAULTS)

test-proxmoxer: build ## Drive pve-sim with the Python client proxmoxer
	@hack/setup-python
	hack/isolate $(PYTHON_BIN)/python hack/pve-sim/proxmoxer_check.py $(BIN)/pve-sim

test-transcripts: ## Replay Proxmox's recorded replies against pve-sim; TRANSCRIPTS names another folder
	@cargo build $(CARGO_FLAGS) --example replay
	@$(BIN)/examples/replay $(if $(TRANSCRIPTS),"$(TRANSCRIPTS)",--at-least 95 ../shared/pve-transcripts)

test-install: ## Check `cargo install` from git and from `cargo package`; builds everything again
	hack/release/check-install.sh

test-image: setup ## Have the image that `make image` wrote provision a machine
	IMAGE_ARCHIVE=$(abspath $(or $(DIST),dist))/capve-image.tar \
	  cargo test $(CARGO_FLAGS) --test e2e the_image_provisions_a_machine

bench: setup ## Measure the release binary against its targets; SCENARIOS picks some
	cargo bench --locked --bench fleet -- $(SCENARIOS)

bench-cluster: setup build ## Time real Nodes from the stock image and from a baked template, as root
	@$(AS_ROOT) hack/cluster/setup
	@$(AS_ROOT) $(BIN)/capve-cluster bench

churn: setup ## Make, fail and delete machines for 10 minutes; memory must stay flat
	cargo bench --locked --bench fleet -- churn

crds: ## Write crds/ and the API reference from the types in src/api
	UPDATE_CRDS=1 cargo test $(CARGO_FLAGS) --lib crds
	UPDATE_CRDS=1 cargo test $(CARGO_FLAGS) --test offline api_reference

templates: ## Write templates/ from src/blueprint
	UPDATE_TEMPLATES=1 cargo test $(CARGO_FLAGS) --lib the_templates_are_current

release: ## Write a clusterctl repository to dist/; IMAGE names the manager's image
	@hack/release/release.sh

image: ## Write the manager's image to dist/, without a container daemon; BINARY packs one already built
	$(if $(BINARY),,cargo build --release --locked --bin capve)
	@hack/release/image.sh "$(or $(BINARY),$(dir $(BIN))release/capve)"

demo: setup build ## Show a cluster with one failing worker in the lab; KEEP=1 leaves it up
	@$(BIN)/capve-demo $(if $(filter-out 0,$(KEEP)),--keep)

demo-cluster: setup build ## Leave a real cluster of three Nodes up, as root, and print how to reach it
	@$(AS_ROOT) hack/cluster/setup
	@$(AS_ROOT) $(BIN)/capve-cluster demo

demo-down: build ## Take down what `make demo KEEP=1` or `make demo-cluster` left up
	@$(BIN)/capve-demo --down
