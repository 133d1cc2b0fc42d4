"""Checks of the installation, and advice on guests. Changes nothing.

`gather` reads the host into `facts`, `judge` draws findings from those alone, and `report`
arranges them.
"""
