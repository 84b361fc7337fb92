# A CRD's own rules cannot see the request, and ClusterClass finds changes by a dry run of this very edit.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: capve-system-immutable-templates
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [infrastructure.cluster.x-k8s.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [pvemachinetemplates]
  variables:
    - name: topologyDryRun
      expression: >-
        has(request.dryRun) && request.dryRun && has(object.metadata.annotations) &&
        'topology.cluster.x-k8s.io/dry-run' in object.metadata.annotations
    # Cluster API answers any change to these templates with a new one, which rolls the machines.
    - name: ofTopology
      expression: >-
        has(oldObject.metadata.labels) && 'topology.cluster.x-k8s.io/owned' in oldObject.metadata.labels ||
        has(oldObject.metadata.ownerReferences) &&
        oldObject.metadata.ownerReferences.exists(owner, owner.kind == 'ClusterClass')
    - name: mutable
      expression: "['onFailure', 'timeouts', 'bootstrapCheck']"
    - name: before
      expression: oldObject.spec.template.spec
    - name: after
      expression: object.spec.template.spec
  validations:
    - expression: >-
        variables.topologyDryRun ||
        variables.after.all(field, field in variables.mutable || field in variables.before) &&
        variables.before.all(field, field in variables.mutable ||
        field in variables.after && variables.after[field] == variables.before[field])
      message: >-
        spec.template.spec is immutable, except for onFailure, timeouts and bootstrapCheck: make a
        PveMachineTemplate with a new name and point the MachineDeployment or control plane at it, which rolls
        the machines
    - expression: variables.topologyDryRun || !variables.ofTopology || variables.after == variables.before
      message: >-
        a ClusterClass manages this template, and would roll its machines: annotate the group in the Cluster's
        spec.topology with pve.infrastructure.cluster.x-k8s.io/on-failure, /bootstrap-check, /create-timeout,
        /bootstrap-timeout or /host-down-timeout instead
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: capve-system-immutable-templates
spec:
  policyName: capve-system-immutable-templates
  validationActions: [Deny]
