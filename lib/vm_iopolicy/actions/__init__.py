"""The use cases, each written once for all hypervisors."""
