#!/bin/sh
# Applies the mirrors and the proxy in /etc/capve/downloads, and the certificates in /etc/capve/extra-ca.
set -eu
# URLs lose a last slash, and the characters that would end a quoted string are percent-encoded.
setting() {
  sed -n "s/^$1=\s*//p" /etc/capve/downloads | sed -E "s|/*\s*$||; s/'/%27/g; s/\"/%22/g; s/[\\]/%5C/g"
}
environment=/etc/capve/downloads.env
: >$environment
chmod 0600 $environment
must_restart=false

if grep -qs BEGIN /etc/capve/extra-ca; then
  # clusterctl folds the PEM into one line and drops its dashes, so it is rebuilt from its words.
  tr -s '[:space:]-' '\n' </etc/capve/extra-ca | awk '
    /^BEGIN$/ { count++; file = "/usr/local/share/ca-certificates/capve-" count ".crt" }
    !file || /^CERTIFICATE$/ { next }
    /^(BEGIN|END)$/ { print "-----" $0 " CERTIFICATE-----" >file; if (/END/) file = ""; next }
    { print >file }'
  update-ca-certificates
  must_restart=true
fi

proxy=$(setting http-proxy)
if [ -n "$proxy" ]; then
  direct=$(setting no-proxy | sed 's/%2[27]//g' | tr -s '][,[:space:]' , | sed 's/^,//; s/,$//')
  direct=localhost,127.0.0.0/8,10.0.0.0/8,172.16.0.0/12,192.168.0.0/16,.svc,.cluster.local,$direct
  printf "%s='%s'\n" http_proxy "$proxy" https_proxy "$proxy" no_proxy "$direct" >>$environment
  mkdir -p /etc/apt/apt.conf.d /etc/systemd/system/containerd.service.d
  for scheme in http https; do
    printf 'Acquire::%s::Proxy "%s";\n' $scheme "$proxy"
    echo "$direct" | tr , '\n' | sed -n "s/^[[:alnum:]][[:alnum:].-]*$/Acquire::$scheme::Proxy::& DIRECT;/p"
  done >/etc/apt/apt.conf.d/90capve-proxy
  printf '[Service]\nEnvironmentFile=%s\n' $environment >/etc/systemd/system/containerd.service.d/proxy.conf
  systemctl daemon-reload
  must_restart=true
fi

mirror=$(setting apt-mirror)
for list in /etc/apt/sources.list /etc/apt/sources.list.d/ubuntu.sources /etc/apt/sources.list.d/debian.sources; do
  if [ -z "$mirror" ] || [ ! -f $list ]; then continue; fi
  # Debian keeps its security updates in an archive of their own, beside the main one.
  mirror=$mirror awk '/^(deb|URIs:)/ {
    for (i = 2; i <= NF; i++)
      if ($i ~ /:.*\/(ubuntu|ubuntu-ports|debian|debian-security)(\/|[.]list)?$/)
        $i = ENVIRON["mirror"] ($i ~ /debian-security/ ? "-security" : "")
  } 1' $list >/etc/capve/sources.new
  mv /etc/capve/sources.new $list
done

mirror=$(setting kubernetes-apt-mirror)
[ -z "$mirror" ] || printf "kubernetes_apt_mirror='%s'\n" "$mirror" >>$environment

mirror=$(setting registry-mirror)
if [ -n "$mirror" ]; then
  case $mirror in */v2/*) has_api_path=true ;; *) has_api_path=false ;; esac
  # containerd 1.6 knows no _default.
  for registry in _default registry.k8s.io ghcr.io docker.io; do
    mkdir -p /etc/containerd/certs.d/$registry
    printf '[host."%s"]\ncapabilities = ["pull", "resolve"]\noverride_path = %s\n' "$mirror" $has_api_path \
      >/etc/containerd/certs.d/$registry/hosts.toml
  done
fi

if $must_restart && systemctl -q is-active containerd; then systemctl restart containerd; fi
