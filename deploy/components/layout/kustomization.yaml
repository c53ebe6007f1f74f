# Applies the layout in the ConfigMap node-agent-layout, with the host's own NVIDIA programs.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: node-agent-host-programs
    namespace: node-agent
    files: [sriov-manage, nvidia-smi]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: node-agent, namespace: node-agent}
      spec:
        template:
          spec:
            # To see who has a card open, and when nova-compute started.
            hostPID: true
            containers:
              - name: node-agent
                env:
                  - {name: OS_LAYOUT__FILE, value: /etc/node-agent/layout/layout.yaml}
                  - {name: OS_LAYOUT__SRIOV_MANAGE, value: /opt/host-programs/sriov-manage}
                  - {name: OS_LAYOUT__NVIDIA_SMI, value: /opt/host-programs/nvidia-smi}
                # The limit also holds the programs, of which at most four run at once.
                resources:
                  limits: {memory: 512Mi}
                securityContext:
                  privileged: true
                  allowPrivilegeEscalation: true
                volumeMounts:
                  - {name: layout, mountPath: /etc/node-agent/layout, readOnly: true}
                  - {name: host-programs, mountPath: /opt/host-programs, readOnly: true}
                  - {name: mdevctl, mountPath: /etc/mdevctl.d, readOnly: false}
                  - {name: sys, mountPath: /sys}
            volumes:
              # Under containerd 1.7 a privileged pod's own /sys is still read-only.
              - name: sys
                hostPath: {path: /sys, type: Directory}
              - name: layout
                configMap: {name: node-agent-layout}
              - name: host-programs
                configMap: {name: node-agent-host-programs, defaultMode: 0555}
