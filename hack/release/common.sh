# shellcheck shell=bash
# Sourced by the scripts beside it.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
version=v$(sed -n 's/^version = "\(.*\)"$/\1/p' "$root/Cargo.toml" | head -n 1)
: "${IMAGE:=localhost/capve:$version}"
: "${DIST:=$root/dist}"

fail() {
  echo "error: $*" >&2
  exit 1
}

[[ $IMAGE =~ ^[A-Za-z0-9][][A-Za-z0-9._:/@-]*$ ]] ||
  fail "IMAGE is not an image name like registry.example.com/capve:$version: $IMAGE"
