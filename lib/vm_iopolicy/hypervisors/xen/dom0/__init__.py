"""The running state of Xen guests in dom0: xenstore, I/O threads and cgroups."""
