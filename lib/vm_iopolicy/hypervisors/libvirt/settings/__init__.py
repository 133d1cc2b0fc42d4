"""Translates each kind of setting into values in a domain's XML."""
