# shellcheck shell=bash
# Sourced by the scripts beside it.

here=$(dirname "$(realpath "${BASH_SOURCE[0]}")")
out=$(realpath -m "$here/../../.lab")/cluster
PATH=$PATH:/usr/sbin:/sbin
umask 022

fail() {
  echo "hack/cluster/${0##*/}: $*" >&2
  exit 1
}

# Makes $work, a folder that goes when the script ends. It is beside the results, so that files can be linked and moved.
make_work_folder() {
  work=$(mktemp -d "$out/work.XXXXXX")
  trap 'rm -rf --one-file-system "$work"' EXIT
}

# Writes the index of the flat apt archive in the current folder.
index_archive() {
  apt-ftparchive packages . >Packages
  apt-ftparchive release . >"$work/Release"
  mv "$work/Release" Release
}
