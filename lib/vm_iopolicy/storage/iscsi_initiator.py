"""Logs in to a LUN with open-iscsi. Changes go through iscsiadm, and the state comes from sysfs."""

from __future__ import annotations

import os
import time
from typing import NamedTuple

from vm_iopolicy.host import commands, kernel_files
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Error, Refused

SESSIONS = "/sys/class/iscsi_session"
NAME = "/etc/iscsi/initiatorname.iscsi"
RECORDS = ("/var/lib/iscsi/nodes", "/etc/iscsi/nodes")
AUTH = "node.session.auth."
SECRETS = ("username", "password", "username_in", "password_in")
TIMEOUT, NOTICE_TIMEOUT = 60.0, 10.0
BURST = 1 << 20
SETTINGS = {
    "node.session.iscsi.FirstBurstLength": str(BURST),
    "node.startup": "manual",
    "node.conn[0].startup": "manual",
    # Requests wait for ever. If they failed, a mirror could hide that or the guest would get
    # errors.
    "node.session.timeo.replacement_timeout": "-1",
    "node.session.initial_login_retry_max": "2",
    "node.session.nr_sessions": "1",
    "node.session.scan": "manual",
}


class Link(NamedTuple):
    """The address of an iSCSI LUN, with its CHAP secrets."""

    address: str
    port: int
    target: str
    lun: int
    secrets: dict[str, str]  # By the names in SECRETS.

    @property
    def portal(self) -> str:
        return (
            f"[{self.address}]:{self.port}"
            if ":" in self.address
            else f"{self.address}:{self.port}"
        )

    def __repr__(self) -> str:
        return f"iscsi://{self.portal}/{self.target}/{self.lun}"


def own_name() -> str:
    if not kernel_files.exists(NAME):
        raise Refused("open-iscsi is not installed", "apt install open-iscsi")
    if "InitiatorName=" not in kernel_files.read(NAME):
        # Debian generates the name when the daemon first starts.
        commands.run("systemctl", "start", "iscsid.service")
    for line in kernel_files.read(NAME).splitlines():
        key, _, value = line.strip().partition("=")
        if key == "InitiatorName" and value:
            return value.strip().lower()
    raise Refused(f"{NAME} has no InitiatorName", "iscsi-iname generates a name")


def session(target: str) -> str | None:
    for name in kernel_files.entries(SESSIONS):
        if kernel_files.read_optional(f"{SESSIONS}/{name}/targetname") == target:
            return name
    return None


def has_foreign_record(target: str) -> bool:
    """Whether the target has a node record other than one that we have left."""
    ours = {f"{key} = {value}" for key, value in SETTINGS.items()}
    texts = (kernel_files.read(path) for path in _records(target))
    return any(text and not ours <= set(text.splitlines()) for text in texts)


def is_failing(target: str) -> bool:
    name = session(target)
    return bool(name) and kernel_files.read_optional(f"{SESSIONS}/{name}/state") != "LOGGED_IN"


def device(link: Link) -> str | None:
    folder = f"{SESSIONS}/{session(link.target)}/device"
    for target in (entry for entry in kernel_files.entries(folder) if entry.startswith("target")):
        unit = f"{target.removeprefix('target')}:{link.lun}"
        for name in kernel_files.entries(f"{folder}/{target}/{unit}/block"):
            return f"/dev/{name}"
    return None


def done_while_busy(link: Link) -> str | None:
    """Return the LUN's count of completed requests, or None if no request is in flight."""
    folder = f"/sys/block/{os.path.basename(device(link) or '')}"
    in_flight = (kernel_files.read_optional(f"{folder}/inflight") or "").split()
    if not any(map(int, in_flight)):
        return None
    return kernel_files.read_optional(f"{folder}/device/iodone_cnt")


def log_in(link: Link) -> str:
    """Log in unless there is a session, and return the path of the LUN's device."""
    if not session(link.target):
        node = ("--mode=node", f"--targetname={link.target}", f"--portal={link.portal}")
        _run(*node, "--op=new")
        _configure(link)
        _run(*node, "--login")
    name = session(link.target)
    if kernel_files.read_optional(f"{SESSIONS}/{name}/recovery_tmo") not in ("off", "-1"):
        raise Error(f"the session with {link} would fail requests when the link is down")
    if not device(link):
        host = os.path.realpath(kernel_files.path(f"{SESSIONS}/{name}/device")).split("/")[-2]
        kernel_files.write(f"/sys/class/scsi_host/{host}/scan", f"- - {link.lun}")
    give_up = time.monotonic() + TIMEOUT
    while not ((found := device(link)) and _opens(found)):
        if time.monotonic() > give_up:
            raise Error(f"{link.target} has no disk with the LUN {link.lun}")
        time.sleep(0.1)
    return found


def log_out(target: str) -> None:
    """End the session. Requests that are waiting for a dead link then fail."""
    give_up = time.monotonic() + TIMEOUT
    while name := session(target):
        try:
            _run("--mode=session", f"--sid={name.removeprefix('session')}", "--logout")
        except commands.CommandFailed:
            if session(target) and time.monotonic() > give_up:
                raise
            time.sleep(0.5)


def break_connection(link: Link) -> None:
    """Make a working session fail, since its logout would wait for the requests in flight.

    Any other session with the same portal connects again by itself.
    """
    if not session(link.target) or is_failing(link.target):
        return
    commands.run("ss", "--kill", "--tcp", "dst", link.portal, package="iproute2")
    give_up = time.monotonic() + NOTICE_TIMEOUT
    while not is_failing(link.target) and time.monotonic() < give_up:
        time.sleep(0.1)


def forget(target: str) -> None:
    """Log out, and durably delete the node record with its secrets."""
    log_out(target)
    if _records(target):
        _run("--mode=node", f"--targetname={target}", "--op=delete")
        for folder in filter(kernel_files.exists, RECORDS):
            files.flush_folder(kernel_files.path(folder))


def _opens(path: str) -> bool:
    """The device node appears a moment before the disk is ready, so try to open it."""
    try:
        os.close(os.open(kernel_files.path(path), os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True


def _configure(link: Link) -> None:
    """Edit the node record directly. iscsiadm's arguments would show the secrets to any user."""
    wanted = SETTINGS | {AUTH + key: value for key, value in link.secrets.items()}
    wanted[f"{AUTH}authmethod"] = "CHAP" if link.secrets else "None"
    replaced = {*wanted, *(AUTH + key for key in SECRETS)}
    if not (records := _records(link.target)):
        raise Error(f"iscsiadm has left no record of {link.target} in {' or '.join(RECORDS)}")
    for path in records:
        lines = kernel_files.read(path).splitlines()
        kept = [line for line in lines if line.partition("=")[0].strip() not in replaced]
        text = [*kept[:-1], *(f"{key} = {value}" for key, value in wanted.items()), kept[-1], ""]
        files.write_atomically(kernel_files.path(path), "\n".join(text).encode(), mode=0o600)


def _records(target: str) -> list[str]:
    found = []
    for folder in RECORDS:
        for portal in kernel_files.entries(f"{folder}/{target}"):
            path = f"{folder}/{target}/{portal}"
            found += [f"{path}/{entry}" for entry in kernel_files.entries(path)] or [path]
    return [path for path in found if os.path.isfile(kernel_files.path(path))]


def _run(*arguments: str) -> None:
    commands.run("iscsiadm", *arguments, timeout=180, package="open-iscsi")
