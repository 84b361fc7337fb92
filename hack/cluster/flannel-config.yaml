# With cni.yaml this stands in for Flannel's release: it is the one object that the installer of `capve up` edits.
apiVersion: v1
kind: Namespace
metadata:
  name: kube-flannel
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: kube-flannel-cfg
  namespace: kube-flannel
