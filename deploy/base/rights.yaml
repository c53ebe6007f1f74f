apiVersion: v1
kind: Namespace
metadata:
  name: node-agent
  labels:
    # Its pods mount folders of the host.
    pod-security.kubernetes.io/enforce: privileged
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: node-agent
  namespace: node-agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-agent
rules:
  # RBAC cannot say "its own". admission.yaml does.
  - apiGroups: [kvm.cloud.sap, hypervisor.c5c3.io]
    resources: [hypervisors]
    verbs: [get, list, watch, patch]
  - apiGroups: [kvm.cloud.sap, hypervisor.c5c3.io]
    resources: [evictions]
    verbs: [list, watch]
  - apiGroups: [kvm.cloud.sap, hypervisor.c5c3.io]
    resources: [hypervisors/status, evictions/status]
    verbs: [patch]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-agent
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-agent}
subjects:
  - {kind: ServiceAccount, name: node-agent, namespace: node-agent}
  # Agents under systemd, each as the user node-agent:HOST.
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: node-agents}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: node-agent-events
  # Events of an object that has no namespace go here.
  namespace: default
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  # The heartbeats, and the places for a restart of Nova. For another [kubernetes]
  # lease_namespace, grant the same there.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: node-agent-events
  namespace: default
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: node-agent-events}
subjects:
  - {kind: ServiceAccount, name: node-agent, namespace: node-agent}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: node-agents}
