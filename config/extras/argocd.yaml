# Merge this into Argo CD's ConfigMap argocd-cm.
apiVersion: v1
kind: ConfigMap
metadata:
  name: argocd-cm
data:
  resource.customizations: |
    cluster.drover.dev/*:
      health.lua: |
        local held = {}
        for _, condition in ipairs(obj.status and obj.status.conditions or {}) do
          if condition.status == "True" and condition.observedGeneration == obj.metadata.generation then
            held[condition.type] = condition
          end
        end
        if held.Stalled then
          return {status = "Degraded", message = held.Stalled.message}
        elseif held.Reconciling then
          local status = held.Reconciling.reason == "Paused" and "Suspended" or "Progressing"
          return {status = status, message = held.Reconciling.message}
        elseif held.Ready then
          return {status = "Healthy"}
        end
        return {status = "Progressing", message = "waiting for drover's manager"}
