"""The benchmarks and the demo that `python3 -m tests.lab` runs."""
