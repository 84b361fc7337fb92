name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

defaults:
  run:
    shell: bash

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  version:
    runs-on: ubuntu-24.04
    outputs:
      rust: ${{ steps.rust.outputs.version }}
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the package's version
        run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Read the Rust version that Cargo.toml names
        id: rust
        run: sed -n 's/^rust-version = "\(.*\)"$/version=\1/p' Cargo.toml >>"$GITHUB_OUTPUT"

  linux:
    needs: [test, version]
    strategy:
      matrix:
        include:
          - {architecture: amd64, runner: ubuntu-24.04}
          - {architecture: arm64, runner: ubuntu-24.04-arm}
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    env:
      ARCHITECTURE: ${{ matrix.architecture }}
      RUST: ${{ needs.version.outputs.rust }}
    steps:
      - uses: actions/checkout@v4
      - name: Name the image
        run: echo "IMAGE=ghcr.io/${GITHUB_REPOSITORY,,}:$GITHUB_REF_NAME-$ARCHITECTURE" >>"$GITHUB_ENV"
      # The command must run on Proxmox VE 8, so it is linked against Debian 12's C library.
      - name: Build the command and its image
        run: |
          docker run --rm --user "$(id -u):$(id -g)" --volume "$PWD:/src" --workdir /src \
            --env IMAGE --env CARGO_HOME=/tmp/cargo "docker.io/library/rust:$RUST-bookworm" make image
          cp target/release/capve "capve-linux-$ARCHITECTURE"
      - uses: actions/setup-go@v5
        if: matrix.architecture == 'amd64'
        with:
          go-version-file: hack/tools/go.mod
          cache-dependency-path: hack/tools/go.sum
      - name: Have that very image provision a machine
        if: matrix.architecture == 'amd64'
        run: |
          rustup default "$RUST"
          sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
          make test-image
      - name: Push the image
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          command -v skopeo || { sudo apt-get update -qq && sudo apt-get install -qq --yes skopeo; }
          skopeo login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          skopeo copy --preserve-digests oci-archive:dist/capve-image.tar "docker://$IMAGE"
      - uses: actions/upload-artifact@v4
        with:
          name: capve-linux-${{ matrix.architecture }}
          path: capve-linux-${{ matrix.architecture }}

  desktop:
    needs: [test, version]
    strategy:
      matrix:
        include:
          - {name: darwin-amd64, target: x86_64-apple-darwin, runner: macos-15, suffix: ""}
          - {name: darwin-arm64, target: aarch64-apple-darwin, runner: macos-15, suffix: ""}
          - {name: windows-amd64, target: x86_64-pc-windows-msvc, runner: windows-2025, suffix: .exe}
    runs-on: ${{ matrix.runner }}
    env:
      FILE: capve-${{ matrix.name }}${{ matrix.suffix }}
      RUST: ${{ needs.version.outputs.rust }}
      SUFFIX: ${{ matrix.suffix }}
      TARGET: ${{ matrix.target }}
    steps:
      # The command carries scripts for Linux guests, which must keep their line ends.
      - run: git config --global core.autocrlf false
      - uses: actions/checkout@v4
      - name: Build the command
        run: |
          rustup toolchain install "$RUST" --profile minimal --target "$TARGET"
          cargo "+$RUST" build --release --locked --bin capve --target "$TARGET"
          cp "target/$TARGET/release/capve$SUFFIX" "$FILE"
      - name: See that it starts
        if: matrix.name != 'darwin-amd64'
        run: '"./$FILE" --version'
      - uses: actions/upload-artifact@v4
        with:
          name: capve-${{ matrix.name }}
          path: ${{ env.FILE }}

  publish:
    needs: [linux, desktop]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/download-artifact@v4
        with:
          path: binaries
          merge-multiple: true
      - name: Join the images and publish the clusterctl files
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:$GITHUB_REF_NAME
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker buildx imagetools create --tag "$image" "$image-amd64" "$image-arm64"
          make release IMAGE="$image"
          gh release create "$GITHUB_REF_NAME" --generate-notes "dist/infrastructure-pve/$GITHUB_REF_NAME"/* binaries/*
