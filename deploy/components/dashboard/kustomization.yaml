# A dashboard, in a ConfigMap that Grafana's sidecar picks up.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: node-agent-dashboard
    namespace: node-agent
    files: [node-agent.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}
