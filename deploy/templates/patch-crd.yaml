{{- /* Helm cannot change another release's CRD, so a Job does. Its rights last only as long as it runs. */ -}}
{{- define "node-agent.hook" -}}
name: node-agent-patch-crd
annotations:
  helm.sh/hook: pre-install,pre-upgrade
  helm.sh/hook-weight: {{ quote . }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
{{- if eq (include "node-agent.crds" .) "patch" }}
apiVersion: v1
kind: ServiceAccount
metadata:
  namespace: {{ toJson .Release.Namespace }}
  {{- include "node-agent.hook" 0 | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "node-agent.hook" 0 | nindent 2 }}
rules:
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [hypervisors.kvm.cloud.sap]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "node-agent.hook" 0 | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-agent-patch-crd}
subjects:
  - {kind: ServiceAccount, name: node-agent-patch-crd, namespace: {{ toJson .Release.Namespace }}}
---
apiVersion: batch/v1
kind: Job
metadata:
  namespace: {{ toJson .Release.Namespace }}
  {{- include "node-agent.hook" 1 | nindent 2 }}
spec:
  backoffLimit: 3
  template:
    spec:
      serviceAccountName: node-agent-patch-crd
      restartPolicy: Never
      imagePullSecrets: {{ include "node-agent.pullSecrets" . }}
      containers:
        - name: patch-crd
          image: {{ include "node-agent.image" . | toJson }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args: [patch-crd]
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            seccompProfile: {type: RuntimeDefault}
            capabilities:
              drop: [ALL]
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: scratch
          emptyDir: {medium: Memory, sizeLimit: 1Mi}
{{- end }}
