"""Holds weights, minimums and tenants' limits on steered datastores. Start at `steering`."""
