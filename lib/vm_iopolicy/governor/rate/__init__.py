"""Rate control decides how fast iocost lets requests through to each disk."""
