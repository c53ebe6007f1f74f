"""What the device plugins do, apart from how they talk to the kubelet."""
