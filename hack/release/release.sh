#!/usr/bin/env bash
# Writes a clusterctl provider repository and prints its entry for clusterctl.yaml.
# Variables: IMAGE (the manager's image), DIST (where to write; default dist/).
set -euo pipefail
# shellcheck source=hack/release/common.sh
source "$(dirname "$0")/common.sh"

out=$DIST/infrastructure-pve/$version
rm -rf "$out"
mkdir -p "$out"
out=$(cd "$out" && pwd)

for file in "$root"/crds/*.yaml "$root"/hack/release/{manager,rbac,admission,autoscaler}.yaml; do
  echo ---
  sed -e '1{/^---$/d;}' -e "s|image: CAPVE_IMAGE|image: \"$IMAGE\"|" "$file"
done >"$out/infrastructure-components.yaml"
cp "$root/hack/release/metadata.yaml" "$root"/templates/*.yaml "$out"

echo "# The manager's image is $IMAGE. Add this to ~/.config/cluster-api/clusterctl.yaml:"
cat <<END
providers:
  - name: pve
    type: InfrastructureProvider
    url: $out/infrastructure-components.yaml
END
