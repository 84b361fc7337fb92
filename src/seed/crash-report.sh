#!/bin/sh
# Leaves the ends of the kubelet's and its containers' logs in a file, if the bootstrap has not succeeded. capve may
# only read files in a guest, and kubeadm does not say why what it waits for never comes up.
# This prints nothing and exits 0, so that it cannot be taken for a part of the bootstrap.
exec </dev/null >/dev/null 2>&1

# cloud-init runs the vendor's scripts before the user's, and the user's in the order of their names.
case $0 in
  */scripts/vendor/*)
    cp "$0" "${0%/vendor/*}/zz-capve-crash-report"
    exit 0
    ;;
esac

[ ! -e /run/cluster-api/bootstrap-success.complete ] || exit 0
umask 077
{
  for unit in containerd kubelet; do
    echo "==> $unit <=="
    timeout 10 journalctl --boot --unit "$unit" --lines 200 --output cat --no-pager
  done
  tail -v -n 60 /var/log/containers/*_kube-system_*.log
} >/run/capve-crash-report.log
exit 0
