apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: node-agent
  namespace: node-agent
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: node-agent
  podMetricsEndpoints:
    - port: metrics
      # The alerts and the dashboard name a host by its instance.
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
