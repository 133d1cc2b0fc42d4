"""Rate limits on guests' network devices."""
