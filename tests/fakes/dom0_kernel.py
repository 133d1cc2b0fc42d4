"""dom0's kernel: cgroups that keep the kernel's rules, kernel threads, and loop devices."""

import errno
import os
import shutil

from tests.fakes.host import CGROUP, FakeHost
from tests.fakes.network import FakeNetwork
from vm_iopolicy.host import kernel_files

ALL_CPUS = frozenset(range(4))
KERNEL_THREAD, USER_PROCESS = 0x00208040, 0x00400100
SESSION = "/user.slice/session-1.scope"
SERVICE = "/system.slice/vm-iopolicy.service"
IO_FILES = {"io.weight": "default 100", "io.bfq.weight": "default 100", "io.max": ""}
IO_MAX = ("rbps", "wbps", "riops", "wiops")
LOOP_SET_DIRECT_IO = 0x4C08


def failure(number, name):
    return OSError(number, os.strerror(number), name)


class FakeKernel(FakeHost):
    def __init__(self, root, monkeypatch):
        super().__init__(root, monkeypatch)
        self.network = FakeNetwork(self)
        self.cgroup_of = {}  # The cgroup of each pid.
        self.cpus = {}  # The CPU affinity of each thread.
        self.threads = {}  # The threads of each pid.
        self.refused_moves = {}  # How many more times each pid cannot be moved to a cgroup.
        self.controllers = {}  # Each cgroup's cgroup.subtree_control. The root is "".
        self.limits = {}  # The io.max values, by cgroup and device number.
        self.loops = {}  # The file of each attached loop device.
        self.states = {}  # The State column of `xl list`, by domid.
        self._kernel_threads = []
        self.write("proc/xen/capabilities", "control_d")
        self.write("sys/fs/cgroup/cgroup.controllers", "cpuset cpu io memory pids")
        for cgroup in ("", "/machine.slice", "/system.slice", SERVICE, "/user.slice", SESSION):
            self._add_cgroup(cgroup)
        self.kernel_thread("kworker/0:1-events")
        monkeypatch.setattr(kernel_files, "make_folder", self._make_folder)
        monkeypatch.setattr(kernel_files, "remove_folder", self._remove_folder)
        monkeypatch.setattr(kernel_files, "control", self._control)
        monkeypatch.setattr(os, "sched_getaffinity", self._get_cpus)
        monkeypatch.setattr(os, "sched_setaffinity", self._set_cpus)

    def kernel_thread(self, name):
        pid = self.process(name, parent=2, flags=KERNEL_THREAD, cgroup="")
        self._kernel_threads.append(pid)
        self._list_children()
        return pid

    def process(self, name, *arguments, parent=1, flags=USER_PROCESS, cgroup=SESSION, threads=1):
        pid = self._last_pid = self._last_pid + 10
        self.write(f"proc/{pid}/stat", f"{pid} ({name}) S {parent} 0 0 0 -1 {flags} {'0 ' * 12}7 0")
        self.write(f"proc/{pid}/cmdline", "".join(f"{each}\0" for each in (name, *arguments)))
        self.threads[pid] = range(pid, pid + threads)
        for thread in self.threads[pid]:
            os.makedirs(f"{self.root}/proc/{pid}/task/{thread}")
            self.priorities[thread], self.cpus[thread] = 0, ALL_CPUS
        self.put(pid, cgroup)
        return pid

    def exit(self, pid):
        shutil.rmtree(f"{self.root}/proc/{pid}")
        for thread in self.threads.pop(pid):
            del self.priorities[thread], self.cpus[thread]
        self._list_members(self.cgroup_of.pop(pid))
        self._list_children()

    def put(self, pid, cgroup):
        earlier, self.cgroup_of[pid] = self.cgroup_of.get(pid), cgroup
        self.write(f"proc/{pid}/cgroup", f"0::{cgroup or '/'}")
        for each in {earlier, cgroup} - {None}:
            self._list_members(each)

    def weight(self, cgroup):
        return int(kernel_files.read(f"{CGROUP}{cgroup}/io.weight").split()[1])

    def limit(self, pid, device):
        """Return the io.max values that apply to this process on this device."""
        return self.limits.get((self.cgroup_of[pid], self.number(device)), {})

    def number(self, device):
        return kernel_files.read(f"/sys/class/block/{device}/dev")

    def attach_loop(self, image):
        name = f"loop{sum('/loop' in node for node in self.nodes)}"
        self.loop(name, image)
        self.set(name, "loop/dio", 0)
        self.set(name, "queue/logical_block_size", 512)
        self.loops[name] = image
        return name

    def detach_loop(self, name):
        del self.loops[name]
        shutil.rmtree(f"{self.root}/sys/class/block/{name}/loop")

    def is_direct(self, loop):
        return kernel_files.read(f"/sys/class/block/{loop}/loop/dio") == "1"

    def traces(self):
        """List what differs from a host where the product never ran, except loop devices."""
        ours = [name for name in self.controllers if not name.endswith((".slice", ".scope"))]
        found = [f"cgroup {name}" for name in ours if name not in ("", SERVICE)]
        found += [
            f"{pid} in {at}" for pid, at in self.cgroup_of.items() if at.startswith("/machine")
        ]
        found += [f"class of {thread}" for thread, value in self.priorities.items() if value]
        found += [f"CPUs of {thread}" for thread, cpus in self.cpus.items() if cpus != ALL_CPUS]
        found += [f"direct I/O on {name}" for name in self.loops if self.is_direct(name)]
        for name, lines in self._costs.items():
            found += [f"{name} {line}" for line in lines.values() if "ctrl=user" in line]
        for cgroup in self.controllers:
            weight = kernel_files.read_optional(f"{CGROUP}{cgroup}/io.weight")
            found += [f"weight of {cgroup}"] if weight not in (None, "default 100") else []
        for name in kernel_files.entries("/sys/class/block"):
            scheduler = kernel_files.read_optional(f"/sys/class/block/{name}/queue/scheduler")
            found += [f"scheduler of {name}"] if scheduler and "[none]" not in scheduler else []
        return found + self.network.traces()

    def kernel_write(self, name, text):
        cgroup, _, file = name.removeprefix(CGROUP).rpartition("/")
        writer = {
            "cgroup.procs": self._move,
            "cgroup.subtree_control": self._enable_controllers,
            "io.max": self._limit,
        }.get(file)
        if not writer:
            super().kernel_write(name, text)
            return
        self.before_write(name, text)
        number = writer(cgroup, text) if kernel_files.exists(name) else errno.ENOENT
        if number:
            raise failure(number, name)
        self.after_write(name, text)

    def _move(self, cgroup, text):
        pid = int(text)
        if pid not in self.cgroup_of:
            return errno.ESRCH
        if self.refused_moves.get(pid):
            self.refused_moves[pid] -= 1
            return errno.EINVAL
        if cgroup and self.controllers[cgroup]:
            return errno.EBUSY
        return self.put(pid, cgroup)

    def _enable_controllers(self, cgroup, text):
        wanted = {word.removeprefix("+") for word in text.split()}
        if cgroup and not wanted <= self.controllers[cgroup.rpartition("/")[0]]:
            return errno.ENOENT
        if cgroup and cgroup in self.cgroup_of.values():
            return errno.EBUSY
        fresh = wanted - self.controllers[cgroup]
        self.controllers[cgroup] |= wanted
        listed = " ".join(sorted(self.controllers[cgroup]))
        self.write(f"sys/fs/cgroup{cgroup}/cgroup.subtree_control", listed)
        for child in self._children(cgroup) if "io" in fresh else ():
            self._add_io_files(child)
        return None

    def _limit(self, cgroup, text):
        number, *fields = text.split()
        device = f"/sys/dev/block/{number}"
        if not kernel_files.exists(device) or kernel_files.exists(f"{device}/partition"):
            return errno.ENODEV
        asked = dict(field.split("=") for field in fields)
        if asked.keys() - set(IO_MAX) or {"0", "1"} & set(asked.values()):
            return errno.EINVAL
        merged = self.limits.pop((cgroup, number), {}) | asked
        if kept := {key: int(value) for key, value in merged.items() if value != "max"}:
            self.limits[cgroup, number] = kept
        lines = [
            " ".join([device, *(f"{key}={values.get(key, 'max')}" for key in IO_MAX)])
            for (owner, device), values in self.limits.items()
            if owner == cgroup
        ]
        return self.write(f"sys/fs/cgroup{cgroup}/io.max", "\n".join(lines))

    def _make_folder(self, name):
        cgroup = name.removeprefix(CGROUP)
        if cgroup not in self.controllers:
            self.before_write(name, "mkdir")
            if cgroup.rpartition("/")[0] not in self.controllers:
                raise failure(errno.ENOENT, name)
            self._add_cgroup(cgroup)
            self.after_write(name, "mkdir")

    def _remove_folder(self, name):
        cgroup = name.removeprefix(CGROUP)
        self.before_write(name, "rmdir")
        if cgroup not in self.controllers:
            raise failure(errno.ENOENT, name)
        if self._children(cgroup) or cgroup in self.cgroup_of.values():
            raise failure(errno.EBUSY, name)
        shutil.rmtree(kernel_files.path(name))
        del self.controllers[cgroup]
        self.limits = {key: each for key, each in self.limits.items() if key[0] != cgroup}
        self.after_write(name, "rmdir")

    def _add_cgroup(self, cgroup):
        self.controllers[cgroup] = set()
        for file in ("cgroup.procs", "cgroup.subtree_control"):
            self.write(f"sys/fs/cgroup{cgroup}/{file}", "")
        if cgroup and "io" in self.controllers[cgroup.rpartition("/")[0]]:
            self._add_io_files(cgroup)

    def _add_io_files(self, cgroup):
        for file, text in IO_FILES.items():
            self.write(f"sys/fs/cgroup{cgroup}/{file}", text)

    def _children(self, cgroup):
        return [each for each in self.controllers if each and each.rpartition("/")[0] == cgroup]

    def _list_members(self, cgroup):
        members = (str(pid) for pid, home in self.cgroup_of.items() if home == cgroup)
        self.write(f"sys/fs/cgroup{cgroup}/cgroup.procs", "\n".join(members))

    def _list_children(self):
        living = (str(pid) for pid in self._kernel_threads if pid in self.cgroup_of)
        self.write("proc/2/task/2/children", " ".join(living))

    def _control(self, device, request, argument):
        name = device.removeprefix("/dev/")
        assert request == LOOP_SET_DIRECT_IO
        self.before_write(device, argument)
        if name not in self.loops:
            raise failure(errno.ENXIO, device)
        self.set(name, "loop/dio", argument)
        self.after_write(device, argument)

    def _get_cpus(self, thread):
        if thread not in self.cpus:
            raise failure(errno.ESRCH, None)
        return set(self.cpus[thread])

    def _set_cpus(self, thread, cpus):
        self.before_write("affinity", cpus)
        self._get_cpus(thread)
        self.cpus[thread] = frozenset(cpus)
        self.after_write("affinity", cpus)

    def _ioprio(self, is_get, thread, value=0):
        if not is_get:
            self.before_write("ioprio", value)
        if not is_get and thread in self.priorities:
            self.priorities[thread] = value
            self.after_write("ioprio", value)
        return self.priorities.get(thread)

    def _run(self, *argv, feed="", **_):
        """The product must never stop a slice, because that would kill its guests."""
        if argv[0] in ("tc", "ovs-vsctl"):
            return self.network.run(argv, feed)
        if argv == ("xl", "list"):
            rows = [f"a guest {domid} 160 1 {flags} 1.5" for domid, flags in self.states.items()]
            return "\n".join(["Name ID Mem VCPUs State Time(s)", *rows])
        if argv[0] == "losetup":
            self.detach_loop(argv[-1].removeprefix("/dev/"))
        elif argv[:2] == ("systemctl", "start"):
            self.before_write("systemctl", argv[1:])
            self._add_cgroup(f"/machine.slice/{argv[-1]}")
        else:
            super()._run(*argv)
        return ""

    def _stat(self, path, **options):
        """Only these folders hold devices and mounts, and resolving every path is slow."""
        if str(path).startswith((f"{self.root}/dev", f"{self.root}/srv")) or "/fd/" in str(path):
            return super()._stat(path, **options)
        return self.real_stat(path, **options)
