apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-agent-kubelet
rules:
  # For the topology plugin's annotation. admission.yaml allows nothing else.
  - apiGroups: [""]
    resources: [nodes, pods]
    verbs: [get, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-agent-kubelet
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-agent-kubelet}
subjects:
  - {kind: ServiceAccount, name: node-agent, namespace: node-agent}
  - {apiGroup: rbac.authorization.k8s.io, kind: Group, name: node-agents}
