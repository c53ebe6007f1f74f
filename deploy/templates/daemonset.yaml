{{- if .Values.daemonSet -}}
{{- $set := first (include "node-agent.read" (list . "base/daemonset.yaml") | fromJson).items -}}
{{- range include "node-agent.components" . | splitList " " | compact -}}
  {{- range (printf "components/%s/kustomization.yaml" . | $.Files.Get | fromYaml).patches -}}
    {{- include "node-agent.merge" (list $set.spec (fromYaml .patch).spec) -}}
  {{- end -}}
{{- end -}}

{{- $pod := $set.spec.template.spec -}}
{{- $container := dict "name" "node-agent" "image" (include "node-agent.image" .)
    "imagePullPolicy" .Values.image.pullPolicy
    "resources" .Values.resources "volumeMounts" .Values.volumeMounts -}}
{{- $secret := dict "name" "credentials" "secret" (dict "secretName" .Values.credentialsSecret) -}}
{{- include "node-agent.merge" (list $pod (dict "containers" (list $container)
    "volumes" (prepend .Values.volumes $secret)
    "tolerations" (concat $pod.tolerations .Values.tolerations))) -}}
{{- with .Values.nodeSelector }}{{ $_ := set $pod "nodeSelector" . }}{{ end -}}
{{- if .Values.image.pullSecrets -}}
  {{- $_ := set $pod "imagePullSecrets" (include "node-agent.pullSecrets" . | fromYamlArray) -}}
{{- end -}}

{{- /* New options restart the pods, as the hash in kustomize's ConfigMap does. */ -}}
{{- $hash := print (.Files.Get "base/node-agent.conf") (include "node-agent.config" .) | sha256sum -}}
{{- $_ := set $set.spec.template.metadata "annotations" (dict "checksum/config" $hash) -}}
{{ toYaml $set }}
{{- end }}
