# Publishes each node's Koordinator Device object, from the files that vendors write on the host.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rights.yaml
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: node-agent, namespace: node-agent}
      spec:
        template:
          spec:
            containers:
              - name: node-agent
                env:
                  - {name: OS_KOORDINATOR__ENABLED, value: "true"}
                  - {name: OS_VENDOR_FILES__DIRECTORY, value: /etc/node-agent/vendors}
                volumeMounts:
                  - {name: vendors, mountPath: /etc/node-agent/vendors, readOnly: true}
            volumes:
              - name: vendors
                hostPath: {path: /var/run/koordlet/xpu-device-infos, type: DirectoryOrCreate}
