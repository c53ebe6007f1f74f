# Has the agent write Nova's GPU options, and restart the host's unit nova-compute. It goes with the
# component layout, whose privileges and view of the host's processes it needs.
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
                env:
                  - {name: OS_NOVA__MANAGED_FILE, value: /etc/nova/nova.conf.d/gpu.conf}
                  - name: OS_NOVA__RESTART_COMMAND
                    value: nsenter --target 1 --mount --pid -- systemctl restart nova-compute
                volumeMounts:
                  - {name: nova-options, mountPath: /etc/nova/nova.conf.d}
            volumes:
              - name: nova-options
                hostPath: {path: /etc/nova/nova.conf.d, type: DirectoryOrCreate}
