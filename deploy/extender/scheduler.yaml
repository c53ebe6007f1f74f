# For kube-scheduler's --config.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
extenders:
  - urlPrefix: http://127.0.0.1:9416
    filterVerb: filter
    prioritizeVerb: prioritize
    # One step of its score then outweighs the scheduler's wish to spread pods.
    weight: 20
    # The extender watches the nodes itself, so a request has only their names.
    nodeCacheCapable: true
    # Without it, pods still run; only their choice of node is worse.
    ignorable: true
    managedResources:
      - name: nvidia.com/gpu-topo
