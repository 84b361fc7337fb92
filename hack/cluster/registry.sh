# shellcheck shell=bash
# Writes images into www/ as a static OCI registry. Sourced after common.sh, and needs its work folder.
# shellcheck disable=SC2154 # common.sh sets out and work.

# Copies programs of Debian's, with the libraries that they link to, into FOLDER.
copy_programs() {
  local folder=$1 program file
  shift
  for program in "$@"; do
    for file in "$program" $(chroot "$out/programs" ldd "$program" | grep -o '/[^ ]*'); do
      install -D "$out/programs$(chroot "$out/programs" realpath "$file")" "$folder$file"
    done
  done
}

# Stores FILE among the blobs of REPOSITORY, and prints its descriptor.
add_blob() {
  local repository=$1 file=$2 type=$3 digest
  digest=sha256:$(openssl dgst -sha256 -r "$file" | cut -d' ' -f1)
  mkdir -p "$repository/blobs"
  ln -f "$file" "$repository/blobs/$digest"
  jq -nc --arg type "application/vnd.oci.image.$type" --arg digest "$digest" --argjson size "$(stat -c %s "$file")" \
    '{mediaType: $type, $digest, $size}'
}

# Prints the folder of the repository that holds IMAGE, which is HOST/NAME:TAG.
repository_of() {
  local name=${1%:*}
  echo "$out/www/${name%%/*}/v2/${name#*/}"
}

# Serves the manifest in FILE as IMAGE, by its tag and by its digest.
add_manifest() {
  local image=$1 file=$2 manifests
  manifests=$(repository_of "$image")/manifests
  install -D -m 644 "$file" "$manifests/sha256:$(sha256sum <"$file" | cut -d' ' -f1)"
  install -m 644 "$file" "$manifests/${image##*:}"
}

# Layers are not compressed, which spares each guest the CPU time.
pack_layer() {
  tar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner -C "$1" -cf "$2" .
}

# Serves IMAGE with the OCI settings in CONFIG. It has the base layer, and the files of FOLDER if one is given.
publish() {
  local image=$1 config=$2 folder=${3:-} repository scratch layers
  repository=$(repository_of "$image")
  scratch=$(mktemp -d "$work/image.XXXXXX")
  layers=$(add_blob "$repository" "$out/base.tar" layer.v1.tar)
  if [[ -n $folder ]]; then
    pack_layer "$folder" "$scratch/layer"
    layers+=,$(add_blob "$repository" "$scratch/layer" layer.v1.tar)
  fi
  jq -nc --argjson config "$config" --argjson layers "[$layers]" --arg architecture "$(dpkg --print-architecture)" '{
    $architecture, os: "linux",
    config: ({Env: ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/bin"]} + $config),
    rootfs: {type: "layers", diff_ids: $layers | map(.digest)}
  }' >"$scratch/config"
  config=$(add_blob "$repository" "$scratch/config" config.v1+json)
  jq -nc --argjson config "$config" --argjson layers "[$layers]" \
    '{schemaVersion: 2, mediaType: "application/vnd.oci.image.manifest.v1+json", $config, $layers}' >"$scratch/manifest"
  add_manifest "$image" "$scratch/manifest"
}
