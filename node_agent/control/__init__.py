"""Changes this machine's devices. Under a sysroot, nothing outside the sysroot is changed."""
