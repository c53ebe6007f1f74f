{{- /* The CronJob that keeps the numbers of reslice.free. It can change nothing but its orders. */ -}}
{{- if .Values.reslice.free }}
{{- $leases := dig "kubernetes" "lease_namespace" "default" .Values.config }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: node-agent-reslice
  namespace: {{ toJson .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-agent-reslice
rules:
  - apiGroups: [kvm.cloud.sap, hypervisor.c5c3.io]
    resources: [hypervisors]
    verbs: [get, list, patch]
  - apiGroups: [kvm.cloud.sap, hypervisor.c5c3.io]
    resources: [evictions]
    verbs: [list]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-agent-reslice
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-agent-reslice}
subjects:
  - {kind: ServiceAccount, name: node-agent-reslice, namespace: {{ toJson .Release.Namespace }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: node-agent-reslice
  namespace: {{ toJson $leases }}
rules:
  # RBAC cannot limit a creation by name. The policy below does.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list, create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [node-agent.reslice]
    verbs: [get, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: node-agent-reslice
  namespace: {{ toJson $leases }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: node-agent-reslice}
subjects:
  - {kind: ServiceAccount, name: node-agent-reslice, namespace: {{ toJson .Release.Namespace }}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: node-agent-reslice
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [kvm.cloud.sap, hypervisor.c5c3.io]
        apiVersions: ["*"]
        operations: [UPDATE]
        resources: [hypervisors]
      - apiGroups: [coordination.k8s.io]
        apiVersions: ["*"]
        operations: [CREATE]
        resources: [leases]
  matchConditions:
    - name: is-the-cron-job
      expression: >-
        request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:node-agent-reslice'
  validations:
    - expression: >-
        request.resource.resource == 'leases' ? request.name == 'node-agent.reslice' : (
        object.?spec == oldObject.?spec
        && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && [object.metadata.?annotations.orValue({}), oldObject.metadata.?annotations.orValue({})]
        .all(side, side.all(key, key == 'node-agent.c5c3.io/shapes'
        || object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])))
      message: reslice may write only its own Lease, and the annotation node-agent.c5c3.io/shapes
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: node-agent-reslice
spec:
  policyName: node-agent-reslice
  validationActions: [Deny]
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: node-agent-reslice
  namespace: {{ toJson .Release.Namespace }}
spec:
  schedule: {{ toJson .Values.reslice.schedule }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      # Status 1 says that the idle cards are not enough, which a second try does not change.
      backoffLimit: 0
      activeDeadlineSeconds: 600
      template:
        spec:
          serviceAccountName: node-agent-reslice
          restartPolicy: Never
          imagePullSecrets: {{ include "node-agent.pullSecrets" . }}
          containers:
            - name: reslice
              image: {{ include "node-agent.image" . | toJson }}
              imagePullPolicy: {{ .Values.image.pullPolicy }}
              args:
                - reslice
                - --apply
                - --rest={{ int .Values.reslice.rest }}
                {{- range $type, $number := .Values.reslice.free }}
                - {{ printf "--free=%s=%d" $type (int $number) | replace "$" "$$" | toJson }}
                {{- end }}
                {{- range .Values.reslice.zones }}
                - {{ print "--zone=" . | replace "$" "$$" | toJson }}
                {{- end }}
              env:
                - {name: OS_KUBERNETES__LEASE_NAMESPACE, value: {{ toJson $leases }}}
                {{- with dig "kubernetes" "api_group" "" .Values.config }}
                - {name: OS_KUBERNETES__API_GROUP, value: {{ toJson . }}}
                {{- end }}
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
