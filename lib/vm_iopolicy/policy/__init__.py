"""Reads the policy files, validates them, and resolves the policy of each domain.

Nothing here looks at the host. Start at `store`. The subpackages are layers, from the top:
`compile`, `schema`, `runtime` and `overrides`.
"""
