"""Changes this machine. Under a sysroot, nothing outside it."""
