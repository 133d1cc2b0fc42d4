"""Guests that were tuned by hand are imported, and nothing about them changes."""

import json

from tests.lab.harness import domain, observe
from tests.lab.harness.observe import HOST_WITH_MODEL, cli, configure
from tests.lab.harness.product import CONFIG

TUNING = """
    <iothreads>1</iothreads><cputune><iothreadpin iothread='1' cpuset='0'/></cputune>
    <memoryBacking><hugepages/></memoryBacking><blkiotune><weight>500</weight></blkiotune>
"""
LIMIT = """<iotune><total_iops_sec>30</total_iops_sec><write_bytes_sec>2097152</write_bytes_sec>
    <total_iops_sec_max>60</total_iops_sec_max><size_iops_sec>65536</size_iops_sec></iotune>"""
RATES = "<bandwidth><inbound average='2000' peak='4000'/><outbound average='1000'/></bandwidth>"
POOL = observe.POOL.format(0, 2048, "nr")


def test_importing_and_deleting_the_files_changes_nothing(host, figures):
    pages = observe.pages(host)
    _set_pool(host, pages + 80)
    try:
        _import_and_delete(host, figures)
    finally:
        host.reset()
        _set_pool(host, pages)


def _set_pool(host, pages):
    host.run(["tee", POOL], stdin=str(pages))


def _import_and_delete(host, figures):
    configure(host, settings=HOST_WITH_MODEL)
    driver = "cache='none' io='native' iothread='1'"
    disks = [host.disk("vda", driver=driver, extra=LIMIT), host.disk("vdb", driver=driver)]
    nic = domain.interface_xml(domain.mac("db1", 0), RATES)
    tuned = host.guest("db1", disks=disks, extra=TUNING, devices=nic).start()
    tuned.virsh("blkdeviotune", "vdb", "--live", "--read-iops-sec", 40)
    transient = host.guest(".tmp*", define=False)
    host.run(["virsh", "create", "/dev/stdin"], stdin=transient.xml)
    transient.virsh("blkdeviotune", "vda", "--total-iops-sec", 20, "--total-iops-sec-max", 25)
    saved = host.guest("no").start()
    saved.virsh("blkdeviotune", "vda", "--live", "--config", "--write-iops-sec", 10)
    saved.virsh("blkdeviotune", "vda", "--live", "--write-iops-sec", 15)
    saved.virsh("managedsave")

    def state():
        running = [
            (each.dumpxml(), observe.drives(each), observe.weight(host, each.cgroup()))
            for each in (tuned, transient)
        ]
        stored = [each.dumpxml(inactive=True) for each in (tuned, saved)]
        return running, stored, observe.shaping(tuned), observe.host_state(host)

    before, run, cursor = state(), tuned.progress(), host.journal_cursor()
    drafts = cli(host, "import", "--dry-run").stdout
    figures("files", drafts)
    with host.policy_change():
        reports = json.loads(cli(host, "import", "--json").stdout)["domains"]
    plan, applied = cli(host, "plan", "--json").stdout, observe.applied_changes(host)
    status, again = (host.run(["vm-iopolicy", verb], check=False) for verb in ("status", "import"))
    figures("afterwards", status.stdout + again.stdout)
    after_import = state()
    saved.virsh("start")
    restored = observe.drives(saved)["vda"]["iops_wr"]
    saved.virsh("managedsave")
    with host.policy_change():
        host.run(["rm", *(each["path"] for each in reports)])
    cli(host, "apply")
    after_deletion = state()
    changes = host.journal("VM_IOPOLICY_EVENT=changed", after=cursor)
    figures("changes logged", len(changes))

    def keys(field):
        return {each["name"]: {setting["key"] for setting in each[field]} for each in reports}

    nic = f"network.{tuned.mac()}"
    drivers = {f"disks.{disk}.{key}" for disk in ("vda", "vdb") for key in ("cache", "aio")}
    tuning = {"iothreads.count", "iothreads.cpus", "hugepages", "disks.vda.limit", f"{nic}.egress"}
    assert keys("imported") == {
        "db1": drivers | tuning,
        ".tmp*": {"disks.vda.cache", "disks.vda.limit"},
        "no": {"disks.vda.cache"},
    }
    assert keys("left_out") == {
        "db1": {"io.weight", "disks.vdb.limit", f"{nic}.ingress"},
        ".tmp*": set(),
        "no": {"disks.vda.limit"},
    }
    assert drafts == "".join(f"# {each['path']}\n{each['text']}\n" for each in reports)
    assert all(each["path"].startswith(f"{CONFIG}/domains.d/") for each in reports)
    assert [each["changes"] for each in json.loads(plan)["domains"]] == [[], [], []]
    assert (applied, status.returncode, changes, restored) == ([], 0, [], 15)
    assert again.stdout.count("has a policy already") == 3
    assert after_import == before and after_deletion == before
    assert observe.is_same_run(tuned, run)
