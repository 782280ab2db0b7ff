apiVersion: apps/v1
kind: Deployment
metadata:
  name: drover-manager
  namespace: drover-system
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: drover-manager}
  template:
    metadata:
      labels: {app.kubernetes.io/name: drover-manager}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080"}
    spec:
      serviceAccountName: drover-manager
      securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
      # It must be able to run while the workers that it manages are down.
      tolerations:
      - {key: node-role.kubernetes.io/control-plane, effect: NoSchedule}
      topologySpreadConstraints:
      - maxSkew: 1
        topologyKey: kubernetes.io/hostname
        whenUnsatisfiable: ScheduleAnyway
        labelSelector:
          matchLabels: {app.kubernetes.io/name: drover-manager}
      containers:
      - name: manager
        image: drover:latest
        imagePullPolicy: IfNotPresent
        command: [drover, manager, "--metrics-bind-address=0.0.0.0:8080", --log-format=json]
        ports:
        - {name: metrics, containerPort: 8080}
        livenessProbe:
          httpGet: {path: /healthz, port: metrics}
          timeoutSeconds: 5
        readinessProbe:
          httpGet: {path: /healthz, port: metrics}
          timeoutSeconds: 5
        resources:
          requests: {cpu: 100m, memory: 128Mi}
        securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
