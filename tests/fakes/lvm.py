"""Answers LVM's commands from a list of physical volumes and a list of logical volumes."""

import json
import os

from vm_iopolicy.calibration import lvm
from vm_iopolicy.host import commands

MIB = 1 << 20


class FakeLvm:
    def __init__(self, fake, monkeypatch):
        self.fake = fake
        self.rows = {"pv": [], "lv": []}
        self.created = []
        self.failing = None
        real_create = lvm.create_scratch
        monkeypatch.setattr(commands, "run", self._run)
        monkeypatch.setattr(lvm.shutil, "which", lambda name: name)
        monkeypatch.setattr(lvm, "create_scratch", lambda *args: real_create(*args) and os.devnull)

    def physical(self, device, group, free=10240, pv_attr="a--", vg_attr="wz--n-"):
        row = {"pv_name": self.fake.node(device), "vg_name": group, "pv_free": str(free * MIB)}
        row |= {"vg_extent_size": str(4 * MIB), "pv_attr": pv_attr, "vg_attr": vg_attr}
        self.rows["pv"].append(row)

    def logical(self, group, name, active=True, tags="", host=None):
        row = {"vg_name": group, "lv_name": name, "lv_attr": "-wi-a-" if active else "-wi---"}
        self.rows["lv"].append({**row, "lv_tags": tags, "lv_host": host or os.uname().nodename})

    def names(self):
        return [row["lv_name"] for row in self.rows["lv"]]

    def _run(self, _, verb, *arguments, **__):
        def option(name):
            return arguments[arguments.index(name) + 1]

        if verb == "lvcreate":
            self.logical(arguments[-2], option("--name"), tags=option("--addtag"))
            self.created.append((os.path.basename(arguments[-1]), 4 * int(option("--extents"))))
        if verb == self.failing:
            raise commands.CommandFailed(f"{verb} broke")
        if verb == "lvremove":
            doomed = tuple(arguments[-1].split("/"))
            self.rows["lv"] = [r for r in self.rows["lv"] if (r["vg_name"], r["lv_name"]) != doomed]
        return json.dumps({"report": [self.rows]})
