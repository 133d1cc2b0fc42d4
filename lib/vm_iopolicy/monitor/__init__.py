"""Collects what `status`, `top` and `metrics` report. Nothing in this package changes the host."""
