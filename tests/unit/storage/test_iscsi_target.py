"""The CHAP secrets that an export gets."""

import re

from vm_iopolicy.storage import iscsi_initiator, iscsi_target


def test_no_secret_looks_like_a_number_to_lio_whatever_is_drawn(monkeypatch):
    monkeypatch.setattr(iscsi_target.secrets, "token_hex", lambda size: "0b" * size)
    made = iscsi_target.new_secrets()
    assert tuple(made) == iscsi_initiator.SECRETS
    assert all(re.fullmatch("[a-z][0-9a-f]{32}", each) for each in made.values())


def test_the_secrets_differ():
    """CHAP forbids the same password in both directions."""
    assert len(set(iscsi_target.new_secrets().values())) == len(iscsi_initiator.SECRETS)
