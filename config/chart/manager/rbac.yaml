apiVersion: v1
kind: ServiceAccount
metadata:
  name: drover-manager
  namespace: drover-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drover-manager
rules:
- apiGroups: [cluster.drover.dev]
  resources: [clusters]
  verbs: [get, list, watch, patch]
- apiGroups: [cluster.drover.dev]
  resources: [machinedeployments]
  verbs: [get, list, watch, patch, delete]
- apiGroups: [cluster.drover.dev]
  resources: [machinesets, machines]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [cluster.drover.dev]
  resources: [clusters/status, machinedeployments/status, machinesets/status, machines/status]
  verbs: [patch, update]
# To name an owner, where the API server checks that.
- apiGroups: [cluster.drover.dev]
  resources: [machinedeployments/finalizers, machinesets/finalizers]
  verbs: [update]
# Launches, CAs, kubeconfigs, credentials and addons.
- apiGroups: [""]
  resources: [secrets]
  verbs: [get, list, watch, create, patch, delete]
- apiGroups: [""]
  resources: [configmaps, namespaces]
  verbs: [get]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  verbs: [create]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [drover-manager, drover-namespace-manager]
  verbs: [get, update]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: drover-manager
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drover-manager}
subjects:
- {kind: ServiceAccount, name: drover-manager, namespace: drover-system}
---
# A large scale-up must not starve the manager's own Lease.
apiVersion: flowcontrol.apiserver.k8s.io/v1
kind: FlowSchema
metadata:
  name: drover-system-lease
spec:
  matchingPrecedence: 950
  priorityLevelConfiguration: {name: leader-election}
  distinguisherMethod: {type: ByUser}
  rules:
  - subjects:
    - kind: ServiceAccount
      serviceAccount: {name: drover-manager, namespace: drover-system}
    resourceRules:
    - {apiGroups: [coordination.k8s.io], resources: [leases], verbs: ["*"], namespaces: ["*"]}
