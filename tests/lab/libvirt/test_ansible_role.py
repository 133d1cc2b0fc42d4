"""The example Ansible role, from this machine to two hosts."""

import json
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from tests.lab.harness import observe, process
from tests.lab.harness.product import CONFIG

EXAMPLE = Path(__file__).parents[3] / "examples/ansible"
# The guest's disk is a block device and not a file, so `backing` cannot hold.
POLICY = "group: acme\nio: {weight: 400}\ndisks: {vda: {backing: tap, limit: {iops: %d}}}\n"


def reached_as_the_lab_does(host):
    command = host.ssh_command("")
    return {
        "ansible_ssh_args": shlex.join(
            command[command.index("ssh") + 1 : command.index(host.name)]
        ),
        "ansible_ssh_transfer_method": "piped",
        "ansible_ssh_use_tty": False,
        "ansible_pipelining": True,
        "ansible_python_interpreter": "/usr/bin/python3",
        "ansible_become": False,
    }


def test_the_role_distributes_policy_and_reports_truthfully(cluster, tmp_path, figures):
    host1, host2 = cluster
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    (tmp_path / "host_vars").mkdir()
    for host in cluster:
        variables = json.dumps(reached_as_the_lab_does(host))
        (tmp_path / f"host_vars/{host.name}.json").write_text(variables)
    guest = host1.guest("db1").start()
    before = guest.progress()

    def play(label, *flags):
        """Each host's changed and failed tasks, the guest's limit, and the output."""
        done = subprocess.run(
            process.tethered(["ansible-playbook", "-i", "inventory.ini", *flags, "site.yml"]),
            cwd=tmp_path,
            env=os.environ | {"ANSIBLE_HOME": f"{tmp_path}/.ansible", "LC_ALL": "C.UTF-8"},
            input="",
            capture_output=True,
            text=True,
            timeout=900,
            check=False,
        )
        said = done.stdout + done.stderr
        print(said)
        recap = re.findall(r"(host\d) +: .*changed=(\d+) +unreachable=0 +failed=(\d+)", said)
        counts = {name: (int(changed), int(failed)) for name, changed, failed in recap}
        limit = observe.drives(guest)["vda"]["iops"]
        figures(label, f"changed and failed {counts}, limit {limit}")
        return counts, limit, said

    policy = tmp_path / "policy/all/domains.d/db1.yaml"
    policy.write_text(POLICY % 30)
    first = play("first run")
    second = play("second run")
    policy.write_text(POLICY % 60)
    (tmp_path / "policy/hosts/host2/domains.d").mkdir(parents=True)
    (tmp_path / "policy/hosts/host2/domains.d/db1.yaml").write_text("io: {wieght: 400}")
    rehearsal = play("check mode", "--check", "--limit", "host1")
    rehearsed = host1.read(f"{CONFIG}/domains.d/db1.yaml")
    last = play("an edit, and a bad file for host2")

    # On host1, which has `apply: manual` and the guest, apply is the third change.
    assert first[:2] == ({"host1": (3, 0), "host2": (2, 0)}, 30)
    assert second[:2] == ({"host1": (0, 0), "host2": (0, 0)}, 30)
    assert re.search(r"disks\.vda\.backing.*unenforceable", second[2])
    assert (*rehearsal[:2], rehearsed) == ({"host1": (2, 0)}, 30, POLICY % 30)
    assert last[:2] == ({"host1": (2, 0), "host2": (0, 1)}, 60)
    assert "domains.d/db1.yaml:1:6: unknown key 'wieght'" in last[2]
    assert host2.read(f"{CONFIG}/domains.d/db1.yaml") == POLICY % 30
    assert not host2.run("find /tmp -maxdepth 1 -name 'vm-iopolicy.*'").stdout
    after = guest.progress()
    assert after.boot == before.boot and not after.errors
