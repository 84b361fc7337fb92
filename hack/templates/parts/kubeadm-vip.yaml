# kube-vip as a static pod of kubeadm's.

#define endpoint-files
- path: /etc/kubernetes/manifests/kube-vip.yaml
  permissions: "0600"
  content: |
    #insert kube-vip-pod

#define kube-vip-kubeconfig
path: /etc/kubernetes/admin.conf

#define endpoint-commands
# On the first machine admin.conf has no rights until kubeadm, which needs the address, is done.
- >-
  if grep -qs InitConfiguration /run/kubeadm/kubeadm.yaml /etc/kubeadm.yml; then
  sed -i 's|path: /etc/kubernetes/admin.conf|path: /etc/kubernetes/super-admin.conf|'
  /etc/kubernetes/manifests/kube-vip.yaml; fi

#define endpoint-post-commands
# Nothing can revoke super-admin.conf, so kube-vip gives it back. The test keeps a failure of kubeadm's a failure.
- >-
  test -f /run/cluster-api/bootstrap-success.complete &&
  sed -i 's|path: /etc/kubernetes/super-admin.conf|path: /etc/kubernetes/admin.conf|'
  /etc/kubernetes/manifests/kube-vip.yaml
