# The ClusterClass "pve". Its variables are whole specs, so a cluster can use any field of the API.

#define any-spec
required: true
schema:
  openAPIV3Schema:
    type: object
    x-kubernetes-preserve-unknown-fields: true

#define match-workers
matchResources:
  machineDeploymentClass:
    names: [worker]

#define file
apiVersion: cluster.x-k8s.io/v1beta2
kind: ClusterClass
metadata:
  name: pve
spec:
  infrastructure:
    templateRef:
      apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
      kind: PveClusterTemplate
      name: pve
  controlPlane:
    templateRef:
      apiVersion: controlplane.cluster.x-k8s.io/v1beta2
      kind: KubeadmControlPlaneTemplate
      name: pve
    machineInfrastructure:
      templateRef:
        apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
        kind: PveMachineTemplate
        name: pve
    #insert deletion
    healthCheck:
      #insert checks
  workers:
    machineDeployments:
      - class: worker
        bootstrap:
          templateRef:
            apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
            kind: KubeadmConfigTemplate
            name: pve
        infrastructure:
          templateRef:
            apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
            kind: PveMachineTemplate
            name: pve
        #insert deletion
        healthCheck:
          #insert checks
  variables:
    - name: sshKeys
      required: true
      schema:
        openAPIV3Schema:
          description: Public keys that may log in as root.
          type: array
          items:
            type: string
    - name: pveCluster
      #insert any-spec
          description: The spec of a PveCluster. kube-vip announces its controlPlaneEndpoint.host.
    - name: controlPlaneMachine
      #insert any-spec
          description: The spec of a PveMachine, for the control plane.
    - name: workerMachine
      #insert any-spec
          description: The spec of a PveMachine, for workers. A MachineDeployment may override it.
  patches:
    - name: infrastructure
      definitions:
        - selector:
            apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
            kind: PveClusterTemplate
            matchResources:
              infrastructureCluster: true
          jsonPatches:
            - {op: replace, path: /spec/template/spec, valueFrom: {variable: pveCluster}}
        - selector:
            apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
            kind: PveMachineTemplate
            matchResources:
              controlPlane: true
          jsonPatches:
            - {op: replace, path: /spec/template/spec, valueFrom: {variable: controlPlaneMachine}}
        - selector:
            apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
            kind: PveMachineTemplate
            #insert match-workers
          jsonPatches:
            - {op: replace, path: /spec/template/spec, valueFrom: {variable: workerMachine}}
    - name: bootstrap
      definitions:
        - selector:
            apiVersion: controlplane.cluster.x-k8s.io/v1beta2
            kind: KubeadmControlPlaneTemplate
            matchResources:
              controlPlane: true
          jsonPatches:
            - op: add
              path: /spec/template/spec/kubeadmConfigSpec/users
              valueFrom:
                template: |
                  #insert users
            - op: add
              path: /spec/template/spec/kubeadmConfigSpec/files
              valueFrom:
                template: |
                  #insert files
                  #insert endpoint-files
        - selector:
            apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
            kind: KubeadmConfigTemplate
            #insert match-workers
          jsonPatches:
            - op: add
              path: /spec/template/spec/users
              valueFrom:
                template: |
                  #insert users
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: PveClusterTemplate
metadata:
  name: pve
spec:
  template:
    spec: {}
---
apiVersion: infrastructure.cluster.x-k8s.io/v1alpha1
kind: PveMachineTemplate
metadata:
  name: pve
spec:
  template:
    spec:
      source:
        #insert source
---
apiVersion: controlplane.cluster.x-k8s.io/v1beta2
kind: KubeadmControlPlaneTemplate
metadata:
  name: pve
spec:
  template:
    spec:
      kubeadmConfigSpec:
        #insert control-plane-config
---
apiVersion: bootstrap.cluster.x-k8s.io/v1beta2
kind: KubeadmConfigTemplate
metadata:
  name: pve
spec:
  template:
    spec:
      #insert worker-config
