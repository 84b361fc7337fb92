# clusterctl removes cluster-wide objects on upgrade and delete only if their names start with the namespace.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: capve-manager
  namespace: capve-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: capve-system-manager
rules:
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources:
      - pveclusters
      - pvemachines
      - pvemachinetemplates
      - pvemachinepools
      - pvemachinepooltemplates
    verbs: [get, list, watch, patch, update]
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources:
      - pveclusters/status
      - pvemachines/status
      - pvemachinetemplates/status
      - pvemachinepools/status
      - pvemachinepooltemplates/status
    verbs: [get, patch, update]
  # For owner references that block their owner's deletion.
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [pveclusters/finalizers, pvemachines/finalizers, pvemachinepools/finalizers]
    verbs: [update]
  # Pool members and load balancers.
  - apiGroups: [infrastructure.cluster.x-k8s.io]
    resources: [pvemachines]
    verbs: [create, delete]
  - apiGroups: [cluster.x-k8s.io]
    resources: [clusters, machines, machinepools, machinehealthchecks]
    verbs: [get, list, watch]
  # To tell whether a drained machine's replacement may come first, and when it has come.
  - apiGroups: [cluster.x-k8s.io]
    resources: [machinedeployments]
    verbs: [get]
  # Patched to ask for a replacement; deleted so that a pool's member or a drained host's worker is drained first.
  - apiGroups: [cluster.x-k8s.io]
    resources: [machines]
    verbs: [patch, delete]
  # To tell why a bootstrap provider, of any kind, has made no data.
  - apiGroups: [bootstrap.cluster.x-k8s.io]
    resources: ["*"]
    verbs: [get]
  # Read by name only. Credentials are patched with a finalizer and an owner.
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, patch]
  - apiGroups: [ipam.cluster.x-k8s.io]
    resources: [ipaddressclaims]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [ipam.cluster.x-k8s.io]
    resources: [ipaddresses, inclusterippools, globalinclusterippools]
    verbs: [get]
  - apiGroups: [events.k8s.io]
    resources: [events]
    verbs: [create, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: capve-system-manager
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: capve-system-manager
subjects:
  - kind: ServiceAccount
    name: capve-manager
    namespace: capve-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: capve-leader-election
  namespace: capve-system
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, create, update, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: capve-leader-election
  namespace: capve-system
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: capve-leader-election
subjects:
  - kind: ServiceAccount
    name: capve-manager
    namespace: capve-system
