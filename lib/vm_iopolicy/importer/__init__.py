"""Writes policy files from the settings that guests already have.

Applying such a file must change nothing. So the importer reads a domain, tries each setting with
the code behind `plan`, and writes only the settings that would cause no change.
"""
