# The project's own CRDs, for a cluster without CobaltCore's operator.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - crds.yaml
