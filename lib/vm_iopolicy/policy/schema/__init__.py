"""The keys and values that policy files accept."""
