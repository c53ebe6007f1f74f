"""A Kubernetes node for a built host: a real kubelet and containerd, and a real kube-scheduler."""
