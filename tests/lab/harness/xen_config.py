"""Configuration files for xl, laid out as xen-create-image lays them out."""

from collections.abc import Sequence
from dataclasses import dataclass

KERNEL_ARGUMENTS = (
    "console=hvc0 loglevel=1 panic=-1 mitigations=off cryptomgr.notests init_on_alloc=0 "
    "norandmaps no_timer_check nowatchdog ipv6.disable=1 audit=0 lsm=capability 8250.nr_uarts=0 "
    "initcall_blacklist=i8042_init,cmos_init,jent_mod_init,trace_eval_init,tracer_init_tracefs"
)


@dataclass(frozen=True)
class XenDisk:
    """`template` is a disk specification with the fields {path} and {vdev}."""

    vdev: str
    path: str
    template: str = ""

    @property
    def is_volume(self) -> bool:
        return self.path.startswith("/dev/")

    @property
    def spec(self) -> str:
        usual = ("phy" if self.is_volume else "file") + ":{path},{vdev},w"
        return (self.template or usual).format(path=self.path, vdev=self.vdev)


def config_text(
    name: str, boot: str, vcpus: int, memory: int, disks: Sequence[str], vifs: Sequence[str]
) -> str:
    disk_lines = "".join(f"                  '{spec}',\n" for spec in disks)
    vif_list = ", ".join(f"'{spec}'" for spec in vifs)
    network = f"vif         = [ {vif_list} ]\n" if vifs else ""
    return f"""\
#
# The lab's guest {name}.
#

#
#  What it boots, and its size
#
{boot}

vcpus       = '{vcpus}'
memory      = '{memory}'

#
#  Disks
#
disk        = [
{disk_lines}              ]

#
#  Name
#
name        = '{name}'

#
#  Network
#
{network}
#
#  When it stops
#
on_poweroff = 'destroy'
on_reboot   = 'restart'
on_crash    = 'destroy'

"""
