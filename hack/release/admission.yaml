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
  validations:
    - expression: variables.topologyDryRun || object.spec.template.spec == oldObject.spec.template.spec
      message: >-
        spec.template.spec is immutable: make a PveMachineTemplate with a new name and point the
        MachineDeployment or control plane at it, which rolls the machines
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: capve-system-immutable-templates
spec:
  policyName: capve-system-immutable-templates
  validationActions: [Deny]
