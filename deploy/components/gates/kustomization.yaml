# Makes the operator wait for the agent on the hosts with the label node-agent.c5c3.io/gated=true.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - gates.yaml
