"""Sets rate limits on the guests' network devices."""
