{{- /* Every object of base/ and of the components in use, but for the Namespace and the DaemonSet. */ -}}
{{- $folders := list "base" -}}
{{- range include "node-agent.components" . | splitList " " | compact -}}
  {{- $folders = append $folders (print "components/" .) -}}
{{- end -}}
{{- range $folder := $folders -}}
{{- $kustomization := print $folder "/kustomization.yaml" | $.Files.Get | fromYaml -}}

{{- range $kustomization.resources -}}
{{- range (include "node-agent.read" (list $ (print $folder "/" .)) | fromJson).items -}}
{{- if eq .kind "CustomResourceDefinition" -}}
  {{- $_ := set .metadata "annotations" (dict "helm.sh/resource-policy" "keep") -}}
{{- else if and (eq $folder "components/monitoring") $.Values.monitoring.labels -}}
  {{- $_ := set .metadata "labels" $.Values.monitoring.labels -}}
{{- else if and (eq $folder "components/gates") .spec.policyName $.Values.gates.selector -}}
  {{- $key := hasKey .spec "paramRef" | ternary "selector" "objectSelector" -}}
  {{- $_ := set (.spec.paramRef | default .spec.matchResources) $key $.Values.gates.selector -}}
{{- end -}}
{{- if not (has .kind (list "Namespace" "DaemonSet")) }}
---
{{ toYaml . }}
{{- end -}}
{{- end -}}
{{- end -}}

{{- range $kustomization.configMapGenerator -}}
{{- $data := dict -}}
{{- range .files }}{{ $_ := set $data . ($.Files.Get (print $folder "/" .)) }}{{ end -}}
{{- if and (eq $folder "base") $.Values.config -}}
  {{- /* Files are read in the order of their names, so this one wins. */ -}}
  {{- $_ := set $data "values.conf" (include "node-agent.config" $) -}}
{{- end }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .name }}
  namespace: {{ toJson $.Release.Namespace }}
  {{- with dig "options" "labels" dict . }}
  labels: {{ toJson . }}
  {{- end }}
data: {{ toJson $data }}
{{- end -}}
{{- end -}}

{{- with .Values.layout }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: node-agent-layout
  namespace: {{ toJson $.Release.Namespace }}
data:
  layout.yaml: {{ toYaml . | toJson }}
{{- end }}
