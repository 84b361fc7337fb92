# Cargo picks features by what it is asked to build. Every target here asks for the whole workspace with its
# dev-dependencies (which --examples brings in), so that no crate is compiled twice.
CARGO_FLAGS := --workspace --locked
BIN := $(or $(CARGO_TARGET_DIR),target)/debug
SCRIPTS = $(shell grep -rlE '^.!/(usr/)?bin/(env )?(ba)?sh' .ci hack src)

.PHONY: help build setup lint test test-guest crds templates release image test-install demo demo-down
.PHONY: help build setup lint test bench churn crds templates release image test-install demo demo-down

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "  make %-12s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build capve, pve-sim and the demo for debugging
	cargo build $(CARGO_FLAGS) --bins --examples

setup: ## Put etcd, Kubernetes and Cluster API in .lab/
	@hack/setup

lint: ## Check formatting, clippy and the shell scripts
	cargo fmt --all --check
	cargo clippy $(CARGO_FLAGS) --all-targets -- --deny warnings
	shellcheck --external-sources --source-path=SCRIPTDIR $(SCRIPTS)

test: setup ## Run the unit, offline and end-to-end tests
	cargo test $(CARGO_FLAGS) --no-fail-fast

test-guest: setup ## Boot real guests under QEMU; GUEST_SUITE=bookworm for cloud-init 22
	@hack/guest/build-image $(GUEST_SUITE)
	LAB_TIMEOUT=$${LAB_TIMEOUT:-900} cargo test $(CARGO_FLAGS) --test e2e -- --ignored --test-threads=2 guest
bench: setup ## Measure the release binary against its targets; SCENARIOS picks some
	cargo bench --locked --bench fleet -- $(SCENARIOS)

churn: setup ## Make, fail and delete machines for 10 minutes; memory must stay flat
	cargo bench --locked --bench fleet -- churn

crds: ## Write crds/ and the API reference from the types in src/api
	UPDATE_CRDS=1 cargo test $(CARGO_FLAGS) --lib crds
	UPDATE_CRDS=1 cargo test $(CARGO_FLAGS) --test offline api_reference

templates: ## Write templates/ from hack/templates/parts
	hack/templates/generate.sh

release: ## Write a clusterctl repository to dist/; IMAGE names the manager's image
	@hack/release/release.sh

image: ## Write the manager's image to dist/, without a container daemon; BINARY packs one already built
	$(if $(BINARY),,cargo build --release --locked --bin capve)
	@hack/release/image.sh "$(or $(BINARY),$(BIN)/../release/capve)"

test-install: ## Check `cargo install` from git and from `cargo package`; builds everything again
	hack/release/check-install.sh
	UPDATE_CRDS=1 cargo test $(CARGO_FLAGS) --test offline generated

demo: setup build ## Show a cluster with one failing worker in the lab; KEEP=1 leaves it up
	@$(BIN)/capve-demo $(if $(filter-out 0,$(KEEP)),--keep)

demo-down: build ## Take down what `make demo KEEP=1` left up
	@$(BIN)/capve-demo --down
