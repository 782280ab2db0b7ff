# What the cluster autoscaler needs of drover's objects. Bind it to the autoscaler's account.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drover-autoscaler
rules:
- apiGroups: [cluster.drover.dev]
  resources: [machinedeployments, machinesets]
  verbs: [get, list, watch]
- apiGroups: [cluster.drover.dev]
  resources: [machines]
  verbs: [get, list, watch, update]
- apiGroups: [cluster.drover.dev]
  resources: [machinedeployments/scale, machinesets/scale]
  verbs: [get, patch, update]
