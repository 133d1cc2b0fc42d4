"""Knows which files in the config directory are policy, and of which kind each is.

Every hook imports this module.
"""

from __future__ import annotations

import os

HOST = "host.yaml"
DOMAINS = "domains.d"
PROFILES = "profiles.d"
GROUPS = "groups.d"
RULES = "rules.d"
JSON = (".json", ".JSON")
SUFFIXES = (".yaml", ".yml", ".YAML", ".YML", *JSON)
FOLDERS = {DOMAINS: SUFFIXES, PROFILES: SUFFIXES, GROUPS: SUFFIXES, RULES: JSON}

CODE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
SHIPPED = os.path.join(CODE, "profiles")


def listing(folder: str, suffixes: tuple[str, ...]) -> list[str]:
    try:
        return policy_names(os.listdir(folder), suffixes)
    except FileNotFoundError:
        return []


def policy_names(names: list[str], suffixes: tuple[str, ...]) -> list[str]:
    """Select the policy files. Backups by editors and dpkg have another suffix or a leading dot."""
    return sorted([name for name in names if name.endswith(suffixes) and name[0] != "."])


def kind(path: str) -> str:
    """Return the kind of a policy file: one of FOLDERS, or HOST."""
    folder, _, name = path.rpartition("/")
    if folder == SHIPPED:
        return PROFILES
    parent = folder.rpartition("/")[2]
    return parent if parent in FOLDERS or name != HOST else HOST


def stem(path: str) -> str:
    return path.rpartition("/")[2].rpartition(".")[0]
