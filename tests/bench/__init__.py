"""What the hook and `check` cost, as multiples of a bare interpreter start."""
