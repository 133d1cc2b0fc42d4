"""Collects and formats what `status`, `top` and `metrics` report. It changes no setting."""
