"""Policy files from the settings that guests already have, such that applying them changes nothing.

Read a domain, try each setting with the code that plans, and write down those that pass.
"""
