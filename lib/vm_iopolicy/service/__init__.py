"""The service that follows policy files and hypervisor events."""
