"""Stands in for NVIDIA's vGPU manager, sriov-manage and nvidia-smi, on a built host."""
