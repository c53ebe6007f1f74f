apiVersion: v1
kind: ServiceAccount
metadata:
  name: node-agent-extender
  namespace: node-agent
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: node-agent-extender
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: node-agent-extender
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: node-agent-extender}
subjects:
  - {kind: ServiceAccount, name: node-agent-extender, namespace: node-agent}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: node-agent-extender
  namespace: node-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: node-agent-extender
  template:
    metadata:
      labels:
        app.kubernetes.io/name: node-agent-extender
    spec:
      serviceAccountName: node-agent-extender
      priorityClassName: system-cluster-critical
      enableServiceLinks: false
      # kube-scheduler reaches it on the host's loopback, and nothing else does.
      hostNetwork: true
      nodeSelector:
        node-role.kubernetes.io/control-plane: ""
      tolerations:
        - {key: node-role.kubernetes.io/control-plane, operator: Exists, effect: NoSchedule}
      containers:
        - name: extender
          image: hypervisor-node-agent
          args: [extender]
          livenessProbe:
            httpGet: {host: 127.0.0.1, path: /healthz, port: 9416}
            initialDelaySeconds: 10
          readinessProbe:
            httpGet: {host: 127.0.0.1, path: /readyz, port: 9416}
          resources:
            requests: {cpu: 10m, memory: 96Mi}
            limits: {memory: 256Mi}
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
