"""NVSwitch partitions, for the commands, libvirt's hook, the API and the kubelet."""
