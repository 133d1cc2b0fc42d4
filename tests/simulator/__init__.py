"""Simulated hosts that run the product's rate control and steering on made-up counters."""
