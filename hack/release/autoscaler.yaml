# What the cluster autoscaler needs, beyond its own role, to scale from zero. Bind it to the autoscaler's account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capve-system-autoscaler
rules:
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [pvemachinetemplates, pvemachinepools, pvemachinepooltemplates]
    verbs: [get, list, watch]
