name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          # The upgrade test builds the released capve from the history.
          fetch-depth: 0
      - uses: actions/setup-go@v5
        with:
          go-version-file: hack/tools/go.mod
          cache-dependency-path: hack/tools/go.sum
      - name: Install the Rust version that Cargo.toml names
        run: rustup default "$(sed -n 's/^rust-version = "\(.*\)"$/\1/p' Cargo.toml)"
      - name: Allow the user namespaces that the lab runs in
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: .ci/run
      - run: make test-upgrade

  advisories:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: hack/setup-linters
      - run: .lab/linters/bin/cargo-deny --workspace --locked check advisories
