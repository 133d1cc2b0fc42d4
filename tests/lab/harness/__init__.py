"""The code that builds, boots and drives lab hosts and their guests, and its own tests."""
