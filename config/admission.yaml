# The manager reads Secrets on a Cluster's behalf, so whoever names one must be allowed to read it.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: drover-secret-access
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
    - apiGroups: [cluster.drover.dev]
      apiVersions: ["*"]
      operations: [CREATE, UPDATE]
      resources: [clusters]
  variables:
  - name: named
    expression: "has(object.spec.existing) ? [object.spec.existing.kubeconfigSecretRef.name] : []"
  - name: namedBefore
    expression: "oldObject != null && has(oldObject.spec.existing) ? [oldObject.spec.existing.kubeconfigSecretRef.name] : []"
  - name: unreadable
    expression: >-
      variables.named.filter(name, !(name in variables.namedBefore) &&
      !authorizer.group('').resource('secrets').namespace(request.namespace).name(name).check('get').allowed())
  validations:
  - expression: size(variables.unreadable) == 0
    reason: Forbidden
    messageExpression: "'you may not read Secret ' + variables.named.join(' or ') + ', so you may not name it; ask for the right to get it'"
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: drover-secret-access
spec:
  policyName: drover-secret-access
  validationActions: [Deny]
