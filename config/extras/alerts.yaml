# Prometheus rules.
groups:
- name: drover
  rules:
  - alert: DroverHasNoLeader
    expr: absent(drover_leader == 1)
    for: 5m
    annotations: {summary: "No manager is acting, so nothing is scaled or repaired."}
  - alert: DroverObjectStalled
    expr: drover_stalled > 0
    for: 10m
    annotations: {summary: "A {{ $labels.kind }} in {{ $labels.namespace }} needs a person: {{ $labels.reason }}."}
  - alert: DroverMachinesDown
    expr: drover_machines{phase=~"Unhealthy|Unknown|Failed"} > 0
    for: 20m
    annotations: {summary: "Cluster {{ $labels.cluster }} has {{ $labels.phase }} Machines that repair has not mended."}
  - alert: DroverCloudCallsFailing
    expr: sum(rate(drover_cloud_call_duration_seconds_count{result!="Ok"}[10m])) / sum(rate(drover_cloud_call_duration_seconds_count[10m])) > 0.5
    for: 15m
    annotations: {summary: "Most calls to the cloud fail."}
