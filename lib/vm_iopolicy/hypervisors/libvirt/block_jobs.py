"""Finds a running guest's backups and block jobs, and the bandwidth that each of them is to have.

A job's own bandwidth is remembered in /run while it has ours, so that it can be given back.
"""

from __future__ import annotations

import os
from collections.abc import Iterable
from contextlib import suppress

from vm_iopolicy.engine.findings import DRIFTED, ENFORCED, PENDING, Finding, ReasonCode
from vm_iopolicy.engine.guest import BlockJob
from vm_iopolicy.host import kernel_files
from vm_iopolicy.hypervisors.libvirt import qemu_monitor
from vm_iopolicy.hypervisors.libvirt.connection import DomainHandle, api
from vm_iopolicy.policy import spelling
from vm_iopolicy.util import files
from vm_iopolicy.util.errors import Error, Refused
from vm_iopolicy.util.paths import RUN_DIR

VERSION = 1
STATUS_FILES = "/run/libvirt/qemu"
BACKUP, PULL_BACKUP = "backup", "pull backup"
KINDS = {
    api.VIR_DOMAIN_BLOCK_JOB_TYPE_PULL: "pull",
    api.VIR_DOMAIN_BLOCK_JOB_TYPE_COPY: "copy",
    api.VIR_DOMAIN_BLOCK_JOB_TYPE_COMMIT: "commit",
    api.VIR_DOMAIN_BLOCK_JOB_TYPE_ACTIVE_COMMIT: "commit",
    api.VIR_DOMAIN_BLOCK_JOB_TYPE_BACKUP: BACKUP,
}


def may_have_any(name: str) -> bool:
    """libvirt's status file saves a call for each disk of the many guests that have no job."""
    try:
        return "<blockjobs active='no'" not in kernel_files.read(f"{STATUS_FILES}/{name}.xml")
    except OSError as error:
        return not isinstance(error, FileNotFoundError)


def of(domain: DomainHandle, disks: Iterable[str]) -> list[BlockJob]:
    """The domain must not be busy with anything but a backup, or this would wait."""
    found = [job for disk in disks if (job := of_disk(domain, disk))]
    if any(job.kind == BACKUP for job in found):
        with suppress(api.libvirtError):  # The backup may just have ended.
            if "mode='pull'" in domain.handle.backupGetXMLDesc(0):
                return [j._replace(kind=PULL_BACKUP) if j.kind == BACKUP else j for j in found]
    return found


def of_disk(domain: DomainHandle, disk: str) -> BlockJob | None:
    info = domain.handle.blockJobInfo(disk, api.VIR_DOMAIN_BLOCK_JOB_INFO_BANDWIDTH_BYTES)
    if not info:
        return None
    return BlockJob(disk, KINDS.get(info["type"], "job"), info["bandwidth"], info["cur"])


def may_edit_definition(job: BlockJob) -> bool:
    """Such a job changes the disk in the stored definition when it ends."""
    return job.kind not in (BACKUP, PULL_BACKUP)


def bandwidths(domain: DomainHandle, jobs: list[BlockJob], limit: int | None) -> dict[str, int]:
    """Return, by disk, the bandwidth that each job is to have. The jobs share `limit` equally."""
    paced = [job for job in jobs if job.kind != PULL_BACKUP]
    record = _read(domain) if paced else {}
    part = limit and max(1, limit // max(1, len(paced)))
    own = {job.disk: _own_bandwidth(job, record) for job in paced}
    return {disk: min(filter(None, (rate, part)), default=0) for disk, rate in own.items()}


def set_bandwidth(domain: DomainHandle, disk: str, bandwidth: int) -> None:
    if not (job := of_disk(domain, disk)):
        return
    record = _read(domain)
    record[disk] = [_own_bandwidth(job, record), bandwidth]
    files.write_record(_path(domain), VERSION, {"disks": record})
    try:
        if job.kind == BACKUP:
            _set_speed_of_backup(domain, disk, bandwidth)
        else:
            in_bytes = api.VIR_DOMAIN_BLOCK_JOB_SPEED_BANDWIDTH_BYTES
            domain.handle.blockJobSetSpeed(disk, bandwidth, in_bytes)
    except (api.libvirtError, Error):
        if of_disk(domain, disk):
            raise


def has_record(domain: DomainHandle) -> bool:
    return os.path.exists(_path(domain))


def forget(domain: DomainHandle) -> None:
    """Call this when the guest has no job."""
    files.remove(_path(domain))


def finding(limit: int, jobs: list[BlockJob], wanted: dict[str, int], running: bool) -> Finding:
    key, shown = "jobs.bandwidth", spelling.bandwidth(limit)
    if not running:
        return Finding(key, shown, PENDING, "the guest is shut off", code=ReasonCode.NOT_RUNNING)
    for job in (each for each in jobs if wanted.get(each.disk, each.bandwidth) != each.bandwidth):
        found = spelling.bandwidth(job.bandwidth) if job.bandwidth else "no limit"
        return Finding(key, shown, DRIFTED, f"the {job.kind} of {job.disk} has {found}", found)
    notes = [
        f"the {job.kind} of {job.disk} has {spelling.bandwidth(job.bandwidth)}"
        if job.disk in wanted
        else "it does not apply to the pull backup, whose client sets the pace"
        for job in jobs
    ]
    return Finding(key, shown, ENFORCED, "; ".join(dict.fromkeys(notes)) or "no job is open")


def _set_speed_of_backup(domain: DomainHandle, disk: str, bandwidth: int) -> None:
    """libvirt 11's own call would wait for the backup to end."""
    for job in qemu_monitor.ask(domain.handle, "query-block-jobs"):
        if job["device"].startswith(f"backup-{disk}-"):
            arguments = {"device": job["device"], "speed": bandwidth}
            qemu_monitor.ask(domain.handle, "block-job-set-speed", arguments)


def _own_bandwidth(job: BlockJob, record: dict[str, list[int]]) -> int:
    own, written = record.get(job.disk, (0, None))
    return own if written == job.bandwidth else job.bandwidth


def _read(domain: DomainHandle) -> dict[str, list[int]]:
    with suppress(Refused):
        return dict((files.read_record(_path(domain), VERSION) or {}).get("disks", {}))
    return {}


def _path(domain: DomainHandle) -> str:
    return kernel_files.path(f"{RUN_DIR}/block-jobs/{domain.uuid}.json")
