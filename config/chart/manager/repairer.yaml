# The repairer. It holds no cloud credentials, reads no Secret, and can only ask.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: drover-repairer
  namespace: drover-system
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: drover-repairer
rules:
- apiGroups: [cluster.drover.dev]
  resources: [clusters]
  verbs: [list]
- apiGroups: [cluster.drover.dev]
  resources: [machinedeployments, machinesets, machines]
  verbs: [list, patch]
- apiGroups: [coordination.k8s.io]
  resources: [leases]
  resourceNames: [drover-manager, drover-namespace-manager]
  verbs: [get]
- apiGroups: [events.k8s.io]
  resources: [events]
  verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: drover-repairer
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: drover-repairer}
subjects:
- {kind: ServiceAccount, name: drover-repairer, namespace: drover-system}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: drover-repairer
  namespace: drover-system
spec:
  schedule: "* * * * *"
  concurrencyPolicy: Forbid
  startingDeadlineSeconds: 50
  successfulJobsHistoryLimit: 1
  jobTemplate:
    spec:
      backoffLimit: 0
      activeDeadlineSeconds: 240
      template:
        spec:
          serviceAccountName: drover-repairer
          restartPolicy: Never
          securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
          containers:
          - name: repairer
            image: drover:latest
            imagePullPolicy: IfNotPresent
            command: [drover-repairer]
            resources:
              requests: {cpu: 50m, memory: 32Mi}
              limits: {memory: 256Mi}
            securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
