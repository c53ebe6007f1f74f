{{/* Takes the root and a path. Gives {"items": [...]}: that file's objects, in the release's namespace. */}}
{{- define "node-agent.read" -}}
{{- $root := index . 0 -}}
{{- $namespace := $root.Release.Namespace -}}
{{- $text := $root.Files.Get (index . 1)
    | replace "namespace: node-agent" (printf "namespace: %q" $namespace)
    | replace "serviceaccount:node-agent:" (printf "serviceaccount:%s:" $namespace) -}}
{{- $items := list -}}
{{- range splitList "\n---\n" $text -}}
  {{- $items = append $items (fromYaml .) -}}
{{- end -}}
{{- dict "items" $items | toJson -}}
{{- end -}}

{{/* Takes two objects, and changes the first as kustomize's patches do: lists merge by name. */}}
{{- define "node-agent.merge" -}}
{{- $into := index . 0 -}}
{{- range $key, $value := index . 1 -}}
  {{- $old := get $into $key -}}
  {{- if and (kindIs "map" $old) (kindIs "map" $value) -}}
    {{- include "node-agent.merge" (list $old $value) -}}
  {{- else if and (kindIs "slice" $old) (has $key (list "containers" "env" "volumes" "volumeMounts")) -}}
    {{- range $new := $value -}}
      {{- $isKnown := false -}}
      {{- range $old -}}
        {{- if eq .name $new.name -}}
          {{- $isKnown = true -}}
          {{- include "node-agent.merge" (list . $new) -}}
        {{- end -}}
      {{- end -}}
      {{- if not $isKnown }}{{ $old = append $old $new }}{{ end -}}
    {{- end -}}
    {{- $_ := set $into $key $old -}}
  {{- else -}}
    {{- $_ := set $into $key $value -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* Gives "patch", "install" or "none". */}}
{{- define "node-agent.crds" -}}
{{- $hasOperator := .Capabilities.APIVersions.Has "kvm.cloud.sap/v1/Hypervisor" -}}
{{- eq .Values.crds "auto" | ternary ($hasOperator | ternary "patch" "install") .Values.crds -}}
{{- end -}}

{{/* Gives the names of the components in use, joined by spaces. */}}
{{- define "node-agent.components" -}}
{{- $names := .Values.components -}}
{{- if .Values.layout }}{{ $names = append $names "layout" | uniq }}{{ end -}}
{{- if eq (include "node-agent.crds" .) "install" }}{{ $names = append $names "crds" }}{{ end -}}
{{- if .Values.gates.enabled }}{{ $names = append $names "gates" }}{{ end -}}
{{- if .Values.monitoring.dashboard }}{{ $names = append $names "dashboard" }}{{ end -}}
{{- $wanted := toString .Values.monitoring.enabled -}}
{{- $hasPrometheus := .Capabilities.APIVersions.Has "monitoring.coreos.com/v1/PrometheusRule" -}}
{{- if or (eq $wanted "true") (and (eq $wanted "auto") $hasPrometheus) -}}
  {{- $names = append $names "monitoring" -}}
{{- end -}}
{{- join " " $names -}}
{{- end -}}

{{- define "node-agent.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end -}}

{{- define "node-agent.pullSecrets" -}}
[{{ range .Values.image.pullSecrets }}{"name": {{ toJson . }}},{{ end }}]
{{- end -}}

{{/* Gives the values' options as a configuration file. */}}
{{- define "node-agent.config" -}}
{{- range $section, $options := .Values.config }}
[{{ $section }}]
{{- range $name, $value := $options }}
{{- $text := kindIs "slice" $value | ternary (join "," $value) (toString $value) -}}
{{- if kindIs "float64" $value }}{{ $text = toJson $value }}{{ end }}
{{ $name }} = {{ $text | replace "$" "$$" }}
{{- end }}
{{ end -}}
{{- end -}}
