apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - rights.yaml
  - admission.yaml
  - daemonset.yaml
configMapGenerator:
  - name: node-agent
    namespace: node-agent
    files:
      - node-agent.conf
