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

  build:
    needs: test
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
      GH_TOKEN: ${{ github.token }}
    steps:
      - uses: actions/checkout@v4
      - name: Check that the tag is the package's version
        run: grep -qxF "version = \"${GITHUB_REF_NAME#v}\"" Cargo.toml
      - name: Build and push the image
        run: |
          image=ghcr.io/${GITHUB_REPOSITORY,,}:$GITHUB_REF_NAME-$ARCHITECTURE
          docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<<"$GH_TOKEN"
          docker build --tag "$image" .
          docker push "$image"
          docker cp "$(docker create "$image"):/capve" "capve-linux-$ARCHITECTURE"
      - uses: actions/upload-artifact@v4
        with:
          name: capve-linux-${{ matrix.architecture }}
          path: capve-linux-${{ matrix.architecture }}

  publish:
    needs: build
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
