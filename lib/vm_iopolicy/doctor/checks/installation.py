"""Whether policies can take effect at all."""

from __future__ import annotations

from collections.abc import Iterator

from vm_iopolicy.doctor.checks.base import (
    ERROR,
    WARNING,
    Gap,
    Hit,
    NotApplicable,
    Results,
    check,
    of_guests,
)
from vm_iopolicy.doctor.facts import XEN, Facts, Guest, Script, Shape, Unknown, known

NO_LIBVIRTD = "libvirtd is not running on this Xen host"
RELOAD = "Run `systemctl reload libvirtd`, which disturbs no guest."
REINSTALL = (
    "Run `apt install --reinstall -o Dpkg::Options::=--force-confmiss vm-iopolicy`, or the same "
    "with the path of the .deb. Running guests are not disturbed."
)


@check("hypervisor", ERROR, "the hypervisor cannot be reached")
def hypervisor(facts: Facts) -> Results:
    for name, each in facts.hypervisors.items():
        if not isinstance(each, Unknown):
            continue
        if not facts.is_root:
            yield Gap(Unknown(f"{name}'s guests are unknown: {each.reason}", each.hint))
            continue
        unit = "xen" if name == XEN else "libvirtd"
        remedy = f"`journalctl -b -u {unit}` shows what happened to it."
        if facts.has_xen and not facts.is_dom0:
            remedy += (
                " If this is meant to be a Xen host, it has booted without Xen: reboot into it."
            )
        elif each.hint and not facts.is_dom0:
            remedy += f" Hint: {each.hint}"
        yield Hit(f"{name}: {each.reason}", remedy)


@check("hook-installed", ERROR, "libvirt starts guests without their policy")
def hook_installed(facts: Facts) -> Results:
    if facts.hooks is None:
        raise NotApplicable(NO_LIBVIRTD)
    yield from _unusable(known(facts.hooks), " Then run `systemctl reload libvirtd`.")


@check("hook-loaded", ERROR, "the running libvirtd has not noticed the hook")
def hook_loaded(facts: Facts) -> Results:
    if facts.loading is None:
        raise NotApplicable(NO_LIBVIRTD)
    for each in known(facts.loading):
        if each.noticed > each.installed:
            continue
        if each.is_on_record:
            yield Hit(f"it has neither started nor reloaded since {each.folder} got it", RELOAD)
        else:
            why = "the journal no longer tells whether libvirtd was reloaded for the hook"
            yield Gap(Unknown(why, "systemctl reload libvirtd settles it, and disturbs no guest"))


@check("apparmor", ERROR, "AppArmor keeps libvirtd from running the hook")
def apparmor(facts: Facts) -> Results:
    if facts.hooks is None:
        raise NotApplicable(NO_LIBVIRTD)
    if facts.confinement is None:
        raise NotApplicable("AppArmor does not confine libvirtd")
    profile, denied = known(facts.confinement)
    for path, target in denied:
        if path != target:
            remedy = (
                "Replace the link with a copy of the file: AppArmor judges a link by its target."
            )
            yield Hit(f"{path} links to {target}, which the profile {profile} denies", remedy)
            continue
        yield Hit(
            f"the profile {profile} denies {path}",
            "In /etc/apparmor.d/usr.sbin.libvirtd and local/usr.sbin.libvirtd, remove any rule "
            "that denies it, and keep `/etc/libvirt/hooks/** rmix,` and `/usr/sbin/* PUx,`. Then "
            "run `apparmor_parser -r /etc/apparmor.d/usr.sbin.libvirtd`. No guest is disturbed.",
        )


@check("xen-scripts", ERROR, "Xen cannot run our scripts")
def xen_scripts(facts: Facts) -> Results:
    if not facts.is_dom0:
        raise NotApplicable(f"it concerns only {XEN}'s guests")
    yield from _unusable(known(facts.xen_scripts), "")


@check("xen-unscripted", WARNING, "no script of ours runs at the start, so strict cannot refuse it")
def xen_unscripted(facts: Facts) -> Results:
    def look(guest: Guest, _: Shape) -> Iterator[str]:
        if guest.is_strict and guest.stored and not guest.stored.runs_our_script:
            yield "its policy is strict"

    remedy = (
        "In its config, put `script=block-iopolicy,` at the start of a phy or file disk's spec, or "
        "`script=vif-iopolicy` in place of `script=vif-openvswitch`. That counts from the next "
        "`xl create`. Any host that the guest migrates to then needs this package."
    )
    return of_guests(facts, look, remedy, only=XEN)


@check("service", ERROR, "the service does not run, or will not after a reboot")
def service(facts: Facts) -> Results:
    active, enabled = known(facts.service)
    start = "`systemctl enable --now vm-iopolicy`, which puts the policy files in force."
    if not enabled:
        yield Hit("vm-iopolicy.service is not installed", REINSTALL)
    elif enabled.startswith("masked"):
        flag = " --runtime" if enabled == "masked-runtime" else ""
        remedy = f"Run `systemctl unmask{flag} vm-iopolicy`, then {start}"
        yield Hit("vm-iopolicy.service is masked", remedy)
    elif active not in ("active", "reloading"):
        remedy = f"See why with `journalctl -b -u vm-iopolicy`, then run {start}"
        yield Hit(f"vm-iopolicy.service is {active}", remedy)
    elif enabled != "enabled":
        remedy = "Run `systemctl enable vm-iopolicy`."
        yield Hit(f"vm-iopolicy.service runs, but is {enabled}", remedy)


@check("paused", WARNING, "nothing is repaired or refused, and edited files wait")
def paused(facts: Facts) -> Results:
    if facts.paused:
        yield Hit(f"since {facts.paused}", "Once its reason is over, run `vm-iopolicy resume`.")


@check("cgroup-v2", ERROR, "weights, and limits that the kernel holds, cannot work")
def cgroup_v2(facts: Facts) -> Results:
    then = "in /etc/default/grub, run `update-grub`, and reboot the host, which stops its guests."
    if facts.controllers is None:
        remedy = f"Remove `systemd.unified_cgroup_hierarchy=0` from the kernel's arguments {then}"
        yield Hit("/sys/fs/cgroup is not cgroup v2", remedy)
    elif "io" not in known(facts.controllers):
        remedy = f"Use Debian's kernel, remove any `cgroup_disable=io` from its arguments {then}"
        yield Hit("cgroup v2 has no io controller", remedy)


@check("policy-files", WARNING, "a policy file is broken")
def policy_files(facts: Facts) -> Results:
    remedy = (
        "Correct it; `vm-iopolicy check` shows the place. Until then its last valid version is in "
        "use, and a guest whose file was never valid cannot start."
    )
    yield from (Hit(problem, remedy) for problem in known(facts.problems))


def _unusable(scripts: list[Script], then: str) -> Results:
    for path, exists, executable in scripts:
        if not exists:
            yield Hit(f"{path} is missing", REINSTALL)
        elif not executable:
            yield Hit(f"{path} is not executable", f"Run `chmod 755` on it.{then}")
