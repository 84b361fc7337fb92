#!/usr/bin/env bash
# Checks that `cargo install` gives a working capve, from this repository's last commit by its git URL
# and from what `cargo package` makes of it. The two builds share their dependencies.
set -euo pipefail
# shellcheck source=hack/release/common.sh
source "$(dirname "$0")/common.sh"

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target/install}
package=cluster-api-provider-pve

check() {
  local capve=$1/bin/capve
  [[ $("$capve" --version) == "capve ${version#v}" ]] || fail "$capve is not version $version"
  [[ $("$capve" crds | grep -c '^kind: CustomResourceDefinition') == 6 ]] || fail "$capve does not print six CRDs"
  [[ $("$capve" setup --pve-version 9) == *"pveum user token add"* ]] || fail "$capve setup makes no token"
  echo "ok: $2"
}

cargo install --debug --locked --root "$work/git" --git "file://$root" "$package"
check "$work/git" "cargo install --git"

cargo package --locked --no-verify --allow-dirty --manifest-path "$root/Cargo.toml" -p "$package"
tar -xzf "$CARGO_TARGET_DIR/package/$package-${version#v}.crate" -C "$work"
cargo install --debug --locked --root "$work/crate" --path "$work/$package-${version#v}"
check "$work/crate" "cargo install from cargo package"
