#!/usr/bin/env bash
# Packs the binary into an image archive without a container daemon. The archive is an OCI layout,
# and `docker load` reads it too. The same inputs give the same bytes. Needs Linux and GNU tar.
# Usage: image.sh BINARY. Variables: IMAGE (its name), DIST (where to write; default dist/).
set -euo pipefail
# shellcheck source=hack/release/common.sh
source "$(dirname "$0")/common.sh"

binary=${1:?usage: image.sh BINARY}
[[ -x $binary ]] || fail "$binary is not an executable"
case $(uname -sm) in
  "Linux x86_64") architecture=amd64 ;;
  "Linux aarch64") architecture=arm64 ;;
  *) fail "this needs Linux on amd64 or arm64; elsewhere run it in a container, as docs/install.md shows" ;;
esac

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
files=$work/files layout=$work/layout
mkdir -p "$layout/blobs/sha256"

archive() {
  tar --sort=name --mtime=@0 --owner=0 --group=0 --numeric-owner --mode=u=rwX,go=rX -c "$@"
}

# Moves a file among the blobs and prints the fields of its descriptor.
blob() {
  local file=$1 type=$2 digest size
  digest=$(sha256sum <"$file" | cut -d' ' -f1)
  size=$(wc -c <"$file")
  mv "$file" "$layout/blobs/sha256/$digest"
  printf '"mediaType":"application/vnd.oci.image.%s","digest":"sha256:%s","size":%d' "$type" "$digest" "$size"
}

blob_path() {
  sed -E 's|.*"sha256:([0-9a-f]+)".*|blobs/sha256/\1|' <<<"$1"
}

install -D "$binary" "$files/capve"
# The loader and the libraries that the binary links to; a static one has none.
for library in $(ldd "$binary" 2>/dev/null | grep -o '/[^ ]*' || true); do
  install -D "$library" "$files$library"
done
for roots in /etc/ssl/certs/ca-certificates.crt /etc/pki/tls/certs/ca-bundle.crt ""; do
  [[ -n $roots ]] || fail "no CA bundle found: install ca-certificates"
  [[ -f $roots ]] && break
done
install -D -m 0644 "$roots" "$files/etc/ssl/certs/ca-certificates.crt"
install -m 0644 "$root/LICENSE" "$files/LICENSE"
echo 'nonroot:x:65532:65532::/:/sbin/nologin' >"$files/etc/passwd"
echo 'nonroot:x:65532:' >"$files/etc/group"
echo 'hosts: files dns' >"$files/etc/nsswitch.conf"

archive -C "$files" . >"$work/layer"
unpacked=$(sha256sum <"$work/layer" | cut -d' ' -f1)
gzip -n "$work/layer"
layer=$(blob "$work/layer.gz" layer.v1.tar+gzip)

cat >"$work/config" <<END
{"architecture":"$architecture","os":"linux",
 "config":{"User":"65532:65532","Entrypoint":["/capve"],"Cmd":["run"],
  "Labels":{"org.opencontainers.image.version":"$version","org.opencontainers.image.licenses":"Apache-2.0"}},
 "rootfs":{"type":"layers","diff_ids":["sha256:$unpacked"]}}
END
config=$(blob "$work/config" config.v1+json)

cat >"$work/manifest" <<END
{"schemaVersion":2,"mediaType":"application/vnd.oci.image.manifest.v1+json","config":{$config},"layers":[{$layer}]}
END
manifest=$(blob "$work/manifest" manifest.v1+json)

echo '{"imageLayoutVersion":"1.0.0"}' >"$layout/oci-layout"
cat >"$layout/index.json" <<END
{"schemaVersion":2,"manifests":[{$manifest,
 "annotations":{"io.containerd.image.name":"$IMAGE","org.opencontainers.image.ref.name":"$version"}}]}
END
cat >"$layout/manifest.json" <<END
[{"Config":"$(blob_path "$config")","RepoTags":["$IMAGE"],"Layers":["$(blob_path "$layer")"]}]
END

mkdir -p "$DIST"
archive -C "$layout" blobs index.json manifest.json oci-layout >"$DIST/capve-image.tar"
cat <<END
$DIST/capve-image.tar holds $IMAGE ($(du -h "$DIST/capve-image.tar" | cut -f1)). Hand it to the management cluster:
  kind load image-archive $DIST/capve-image.tar
  skopeo copy oci-archive:$DIST/capve-image.tar docker://$IMAGE
END
