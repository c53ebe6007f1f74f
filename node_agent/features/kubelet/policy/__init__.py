"""What the kubelet is offered, and where the scheduler should send a pod."""
