# For what a container can do only when privileged: follow /dev/kmsg, read serial numbers, clean
# cards, and create and remove vGPUs to onboard and decommission.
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
            containers:
              - name: node-agent
                securityContext:
                  privileged: true
                  allowPrivilegeEscalation: true
                volumeMounts:
                  - {name: mdevctl, mountPath: /etc/mdevctl.d, readOnly: false}
                  - {name: sys, mountPath: /sys}
            volumes:
              # Under containerd 1.7 a privileged pod's own /sys is still read-only.
              - name: sys
                hostPath: {path: /sys, type: Directory}
