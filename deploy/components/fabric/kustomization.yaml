# Manages NVSwitch partitions. The host's /opt/fmpm holds fmpm, libnvfm, libjsoncpp and the
# module ids.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: node-agent, namespace: node-agent}
      spec:
        template:
          spec:
            # Fabric Manager listens on the host's loopback.
            hostNetwork: true
            dnsPolicy: ClusterFirstWithHostNet
            containers:
              - name: node-agent
                env:
                  - {name: OS_FABRIC__ENABLED, value: "true"}
                  - {name: OS_FABRIC__FMPM, value: /opt/fmpm/fmpm}
                  # fmpm does not look for its libraries beside itself.
                  - {name: LD_LIBRARY_PATH, value: /opt/fmpm}
                volumeMounts:
                  - {name: fmpm, mountPath: /opt/fmpm, readOnly: true}
            volumes:
              - name: fmpm
                hostPath: {path: /opt/fmpm, type: Directory}
