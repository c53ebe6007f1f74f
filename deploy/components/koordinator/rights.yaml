apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-agent-koordinator
rules:
  - apiGroups: [scheduling.koordinator.sh]
    resources: [devices]
    verbs: [get, create, patch, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-agent-koordinator
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-agent-koordinator}
subjects:
  - {kind: ServiceAccount, name: node-agent, namespace: node-agent}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: node-agents}
