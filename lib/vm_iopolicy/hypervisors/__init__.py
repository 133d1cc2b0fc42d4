"""A domain's description in, a definition out."""
