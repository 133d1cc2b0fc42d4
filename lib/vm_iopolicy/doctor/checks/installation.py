"""Checks the hooks, scripts, service and kernel features that every policy depends on."""

from __future__ import annotations

from collections.abc import Iterator

from vm_iopolicy.doctor.checks.base import (
    ERROR,
    WARNING,
    Case,
    Checks,
    NothingToCheck,
    Results,
    Unchecked,
    check_each_guest,
)
from vm_iopolicy.doctor.facts import XEN, Facts, GuestConfig, GuestFacts, ScriptFile, Unknown, known

NO_LIBVIRTD = "libvirtd is not running on this Xen host"
RELOAD = "Run `systemctl reload libvirtd`, which disturbs no guest."
REINSTALL = (
    "Run `apt install --reinstall -o Dpkg::Options::=--force-confmiss vm-iopolicy`, or the same "
    "with the path of the .deb. Running guests are not disturbed."
)

CHECKS = Checks()


@CHECKS.add("hypervisor", ERROR, "the hypervisor cannot be reached")
def hypervisor(facts: Facts) -> Results:
    for name, each in facts.hypervisors.items():
        if not isinstance(each, Unknown):
            continue
        if not facts.is_root:
            yield Unchecked(Unknown(f"{name}'s guests are unknown: {each.reason}", each.hint))
            continue
        unit = "xen" if name == XEN else "libvirtd"
        remedy = f"`journalctl -b -u {unit}` shows what happened to it."
        if facts.has_xen and not facts.is_dom0:
            remedy += (
                " If this is meant to be a Xen host, it has booted without Xen: reboot into it."
            )
        elif each.hint and not facts.is_dom0:
            remedy += f" Hint: {each.hint}"
        yield Case(f"{name}: {each.reason}", remedy)


@CHECKS.add("hook-installed", ERROR, "libvirt starts guests without their policy")
def hook_installed(facts: Facts) -> Results:
    if facts.hooks is None:
        raise NothingToCheck(NO_LIBVIRTD)
    yield from _unusable_scripts(known(facts.hooks), " Then run `systemctl reload libvirtd`.")


@CHECKS.add("hook-loaded", ERROR, "the running libvirtd has not noticed the hook")
def hook_loaded(facts: Facts) -> Results:
    if facts.loading is None:
        raise NothingToCheck(NO_LIBVIRTD)
    for each in known(facts.loading):
        if each.noticed > each.installed:
            continue
        if each.is_on_record:
            yield Case(
                f"it has not restarted or reloaded since the hook was put in {each.folder}", RELOAD
            )
        else:
            why = "the journal is too short to show whether libvirtd was reloaded for the hook"
            yield Unchecked(Unknown(why, "run systemctl reload libvirtd, which disturbs no guest"))


@CHECKS.add("apparmor", ERROR, "AppArmor keeps libvirtd from running the hook")
def apparmor(facts: Facts) -> Results:
    if facts.hooks is None:
        raise NothingToCheck(NO_LIBVIRTD)
    if facts.confinement is None:
        raise NothingToCheck("AppArmor does not confine libvirtd")
    profile, denied = known(facts.confinement)
    for path, target in denied:
        if path != target:
            remedy = (
                "Replace the link with a copy of the file: AppArmor checks the target of a link."
            )
            yield Case(f"{path} links to {target}, which the profile {profile} denies", remedy)
            continue
        yield Case(
            f"the profile {profile} denies {path}",
            "In /etc/apparmor.d/usr.sbin.libvirtd and local/usr.sbin.libvirtd, remove any rule "
            "that denies it, and keep `/etc/libvirt/hooks/** rmix,` and `/usr/sbin/* PUx,`. Then "
            "run `apparmor_parser -r /etc/apparmor.d/usr.sbin.libvirtd`. No guest is disturbed.",
        )


@CHECKS.add("xen-scripts", ERROR, "Xen cannot run vm-iopolicy's scripts")
def xen_scripts(facts: Facts) -> Results:
    if not facts.is_dom0:
        raise NothingToCheck(f"it concerns only {XEN}'s guests")
    yield from _unusable_scripts(known(facts.xen_scripts), "")


@CHECKS.add(
    "xen-unscripted", WARNING, "a strict start cannot be refused: no vm-iopolicy script runs"
)
def xen_unscripted(facts: Facts) -> Results:
    def examine(guest: GuestFacts, _: GuestConfig) -> Iterator[str]:
        if guest.is_strict and guest.stored and not guest.stored.runs_our_script:
            yield "its policy is strict"

    remedy = (
        "In its config, put `script=block-iopolicy,` at the start of a phy or file disk's spec, or "
        "`script=vif-iopolicy` in place of `script=vif-openvswitch`. It takes effect at the next "
        "`xl create`. Any host that the guest migrates to then needs this package."
    )
    return check_each_guest(facts, examine, remedy, only=XEN)


@CHECKS.add("service", ERROR, "the service does not run, or will not after a reboot")
def service(facts: Facts) -> Results:
    active, enabled = known(facts.service)
    start = "`systemctl enable --now vm-iopolicy`, which puts the policy files in force."
    if not enabled:
        yield Case("vm-iopolicy.service is not installed", REINSTALL)
    elif enabled.startswith("masked"):
        flag = " --runtime" if enabled == "masked-runtime" else ""
        remedy = f"Run `systemctl unmask{flag} vm-iopolicy`, then {start}"
        yield Case("vm-iopolicy.service is masked", remedy)
    elif active not in ("active", "reloading"):
        remedy = f"See why with `journalctl -b -u vm-iopolicy`, then run {start}"
        yield Case(f"vm-iopolicy.service is {active}", remedy)
    elif enabled != "enabled":
        remedy = "Run `systemctl enable vm-iopolicy`."
        yield Case(f"vm-iopolicy.service runs, but is {enabled}", remedy)


@CHECKS.add("paused", WARNING, "paused: no drift is repaired, no start refused, no edit applied")
def paused(facts: Facts) -> Results:
    if facts.paused:
        yield Case(f"since {facts.paused}", "To end the pause, run `vm-iopolicy resume`.")


@CHECKS.add("cgroup-v2", ERROR, "weights, and limits that the kernel enforces, cannot work")
def cgroup_v2(facts: Facts) -> Results:
    then = "in /etc/default/grub, run `update-grub`, and reboot the host, which stops its guests."
    if facts.controllers is None:
        remedy = f"Remove `systemd.unified_cgroup_hierarchy=0` from the kernel's arguments {then}"
        yield Case("/sys/fs/cgroup is not cgroup v2", remedy)
    elif "io" not in known(facts.controllers):
        remedy = f"Use Debian's kernel, remove any `cgroup_disable=io` from its arguments {then}"
        yield Case("cgroup v2 has no io controller", remedy)


@CHECKS.add("policy-files", WARNING, "a policy file is broken")
def policy_files(facts: Facts) -> Results:
    remedy = (
        "Correct it; `vm-iopolicy check` shows the place. Until then its last valid version is in "
        "use, and a guest whose file was never valid cannot start."
    )
    yield from (Case(problem, remedy) for problem in known(facts.problems))


def _unusable_scripts(scripts: list[ScriptFile], then: str) -> Results:
    for path, exists, executable in scripts:
        if not exists:
            yield Case(f"{path} is missing", REINSTALL)
        elif not executable:
            yield Case(f"{path} is not executable", f"Run `chmod 755` on it.{then}")
