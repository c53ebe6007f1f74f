# Serves the device plugins that OS_KUBELET__PLUGINS names. The agent then runs on the nodes that
# have the label node-agent.c5c3.io/device-plugins, in place of the hypervisors.
# A pod cannot start before its kubelet, so a reboot fails the node's GPU pods: see docs/reference/kubelet.md.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources:
  - rights.yaml
  - admission.yaml
patches:
  - patch: |
      apiVersion: apps/v1
      kind: DaemonSet
      metadata: {name: node-agent, namespace: node-agent}
      spec:
        template:
          spec:
            affinity:
              nodeAffinity:
                requiredDuringSchedulingIgnoredDuringExecution:
                  nodeSelectorTerms:
                    - matchExpressions:
                        - {key: node-agent.c5c3.io/device-plugins, operator: Exists}
            containers:
              - name: node-agent
                env:
                  - {name: OS_KUBELET__PLUGINS, value: "vfio,topology"}
                  - {name: OS_KUBELET__ANNOTATE, value: "true"}
                  # Leave these three out where the nodes are OpenStack hypervisors too.
                  - {name: OS_LIBVIRT__ENABLED, value: "false"}
                  - {name: OS_KUBERNETES__ENABLED, value: "false"}
                  - {name: OS_PLACEMENT__ENABLED, value: "false"}
                volumeMounts:
                  - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
                  - {name: pod-resources, mountPath: /var/lib/kubelet/pod-resources, readOnly: true}
            volumes:
              - name: credentials
                secret: {secretName: node-agent, optional: true}
              # Folders, since the kubelet makes its sockets anew when it starts.
              - name: device-plugins
                hostPath: {path: /var/lib/kubelet/device-plugins, type: Directory}
              - name: pod-resources
                hostPath: {path: /var/lib/kubelet/pod-resources, type: Directory}
