# The scheduler extender, beside each kube-scheduler. scheduler.yaml is for those.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - extender.yaml
