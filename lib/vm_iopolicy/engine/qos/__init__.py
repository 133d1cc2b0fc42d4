"""The QoS targets that the governor works towards, and the arithmetic of shares and minimums."""
