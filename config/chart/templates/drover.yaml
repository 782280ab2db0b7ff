{{- /* The objects are those of config/api and config/manager, which are linked into this chart. */}}
{{- $values := .Values }}
{{- $scope := ternary (list "--namespace" .Release.Namespace) list $values.namespaced }}
{{- range $path, $_ := .Files.Glob (ternary "manager/*.yaml" "{api,manager}/*.yaml" $values.namespaced) }}
{{- $text := $.Files.Get $path }}
{{- if hasPrefix "manager/" $path }}
  {{- $text = replace "drover-system" $.Release.Namespace $text }}
  {{- if $values.namespaced }}{{ $text = replace "kind: ClusterRole" "kind: Role" $text }}{{ end }}
{{- end }}
{{- range splitList "\n---\n" $text }}
{{- $object := fromYaml . }}
{{- with $object.Error }}{{ fail . }}{{ end }}
{{- if $object.kind }}
  {{- if hasPrefix "api/" $path }}
    {{- $_ := set $object.metadata "annotations" (dict "helm.sh/resource-policy" "keep" "argocd.argoproj.io/sync-options" "Prune=false,Delete=false") }}
  {{- else if eq $object.kind "Deployment" }}
    {{- $_ := set $object.spec "replicas" $values.replicas }}
    {{- $container := first $object.spec.template.spec.containers }}
    {{- $_ = mergeOverwrite $container (dict "image" $values.image "args" (concat $scope $values.managerArgs) "env" $values.env "resources" $values.resources) }}
  {{- else if eq $object.kind "CronJob" }}
    {{- $container := first $object.spec.jobTemplate.spec.template.spec.containers }}
    {{- $_ := mergeOverwrite $container (dict "image" $values.image "args" (concat $scope $values.repairerArgs)) }}
  {{- else if and (eq $object.kind "ServiceAccount") (eq $object.metadata.name "drover-manager") }}
    {{- $_ := set $object.metadata "annotations" $values.serviceAccountAnnotations }}
  {{- end }}
---
{{ toYaml $object }}
{{- end }}
{{- end }}
{{- end }}
