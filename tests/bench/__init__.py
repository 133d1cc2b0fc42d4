"""What the hook, `check` and the service cost, beside a bare interpreter start."""
