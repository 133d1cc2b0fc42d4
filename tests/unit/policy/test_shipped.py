import json
import random
import re
import shutil

import jsonschema
import pytest

from vm_iopolicy.policy import generate, reference_tables
from vm_iopolicy.policy.compile import validation
from vm_iopolicy.policy.compile.yaml_document import Document
from vm_iopolicy.policy.runtime import setting_table, setting_types
from vm_iopolicy.policy.runtime.problems import Invalid
from vm_iopolicy.policy.schema import model, pydantic_compat, value_forms

# Text that is out of range is left out, since a schema cannot tell.
SAMPLES = [
    *(None, True, False, -1, 0, 1, 7, 8, 64, 65, 999, 8000, 10000, 10001, 10**15, 10**15 + 1),
    *("", "x y", "010", "auto", "off", "yes", "none", "native", "idle", "unmap", "tap", "start"),
    *("manual", "bfq", "dm-band", "2M", "128K", "200MB/s", "1Gbit/s", "30s", "2-3,8", "db*", "/a"),
    *("192.0.2.10", "2001:db8::1"),
    *("AUTO", "No", "Native", "8k", "2048 kB", "100MBIT", "200 mbyte/sec", "20 MS", "1 hour"),
    *([], [1, "2-3"], ["db1"], [[]], [None], {}, {"x": 1}),
]
SELECTORS = {"DISK": "vda", "NIC": "net0", "PATH": "/dev/a"}
FIGURES = dict.fromkeys(model.keys(model.CostModel), 1)


def model_accepts(root, data):
    try:
        validation.validate(Document("x.json", json.dumps(data)), root)
    except Invalid:
        return False
    return True


def published(checkout, root):
    schema = json.loads(
        (checkout / f"policy/schema/{root.__name__.lower()}.schema.json").read_text()
    )
    jsonschema.Draft7Validator.check_schema(schema)
    return jsonschema.Draft7Validator(schema)


def nest(route, value):
    for step in reversed(route.split(".")):
        value = {**(FIGURES if step in FIGURES else {}), SELECTORS.get(step, step): value}
    return value


def test_generated_files_are_in_step_with_the_model(checkout):
    stale = [str(p) for p, text in generate.expected(checkout).items() if p.read_text() != text]
    assert not stale, "run: PYTHONPATH=lib python3 -m vm_iopolicy.policy.generate"


@pytest.mark.parametrize(
    "root",
    model.MODELS.values(),
)
def test_schema_and_model_agree_on_every_key(checkout, root):
    schema = published(checkout, root)
    for route, _ in model.routes(root):
        verdicts = set()
        for sample in SAMPLES:
            if route.endswith("weight") and sample in ("2M", "128K"):
                continue
            if (route, sample) == ("network.NIC.burst", "8k"):
                continue
            data = nest(route, sample)
            verdicts.add(verdict := model_accepts(root, data))
            assert schema.is_valid(data) == verdict, data
        assert verdicts == {True, False}, route


def test_schema_and_model_agree_on_device_names(checkout):
    rng = random.Random(4)
    schema = published(checkout, model.Domain)
    names = ["".join(rng.choices("vda1*?[]/ :Xя", k=rng.randrange(4))) for _ in range(200)]
    for name in [*names, "cache", "egress"]:
        for data in ({"disks": {name: {}}}, {"network": {name: {}}}):
            assert schema.is_valid(data) == model_accepts(model.Domain, data), data


@pytest.mark.parametrize("root", model.MODELS.values())
def test_every_key_is_documented(checkout, root):
    page = (checkout / "docs/policy.md").read_text()
    manual = (checkout / "docs/man/vm-iopolicy.5.scd").read_text().replace("\\_", "_")
    for route, key in model.routes(root):
        assert key.doc.text.endswith("."), route
        entry = entry_for(page, route, key)
        assert re.search(rf"^\| `{entry}` \|.*\| {re.escape(key.doc.text)} \|$", page, re.M), route
        assert f"\n*{entry}*" in manual, route
        if issubclass(key.holds, pydantic_compat.Section):
            assert documented_fields(key.holds)
    assert documented_fields(root)


def entry_for(page, route, key):
    """Follows the page's own pointers: "as io.limit", and "rates"."""
    for section, first in re.findall(r"^\| `(\S+)` \| as (\S+) \|", page, re.M):
        if route.startswith(f"{section}."):
            route = route.replace(section, first, 1)
    section, _, name = route.rpartition(".")
    is_rate = key == model.keys(model.Rates).get(name)
    return name if is_rate and f"| `{section}` | rates |" in page else route


@pytest.mark.parametrize("kind", reference_tables.KINDS, ids=lambda kind: kind.name)
def test_the_spellings_that_the_reference_calls_the_same_are(kind):
    parsed = [kind.form.parse(Document("a", f"a: {each}").data["a"]) for each in kind.spellings]
    assert parsed == parsed[:1] * len(parsed)


def test_every_kind_of_quantity_is_in_the_reference():
    used = {key.holds for root in model.MODELS.values() for _, key in model.routes(root)}
    shown = {
        kind.form.scale.__func__ for kind in reference_tables.KINDS if hasattr(kind.form, "scale")
    }
    assert {form.scale.__func__ for form in used if issubclass(form, value_forms.Quantity)} == shown


def documented_fields(section):
    fields = getattr(section, "model_fields", None) or section.__fields__
    return set(map(pydantic_compat.public_name, fields)) == set(model.keys(section))


@pytest.mark.parametrize(
    ("section", "shape"),
    [
        (model.IoThreads, setting_types.IoThreads),
        (model.Disk, setting_types.DiskSettings),
        (model.Nic, setting_types.NicSettings),
        (model.HostDisk, setting_types.HostDisk),
    ],
)
def test_resolved_shapes_have_the_models_keys(section, shape):
    """A key that only the table of settings names is never read by name, and needs no type."""
    typed = set(shape.__annotations__)
    from_table = set(setting_table.DRIVER_ATTRIBUTES) if section is model.Disk else set()
    assert set(model.keys(section)) == typed | from_table


@pytest.mark.parametrize(
    ("profile", "weight", "threads", "disk"),
    [
        ("database", 400, 2, {"aio": "native", "read_ahead": 0}),
        ("general", 100, 1, {"aio": "native"}),
        ("batch", 25, 1, {"aio": "native"}),
        ("windows", 100, 1, {"aio": "threads"}),
    ],
)
def test_an_upgrade_changes_no_shipped_profile(site, profile, weight, threads, disk):
    site.domains(db1=f"profile: {profile}")
    assert site.resolve("db1").document() == {
        "io": {"weight": weight},
        "iothreads": {"count": threads},
        "disks": {"*": {"cache": "none", "discard": "unmap", **disk}},
    }


def test_the_installed_configuration_changes_nothing(site, checkout):
    shutil.copytree(checkout / "etc", site.config, dirs_exist_ok=True)
    assert site.run("check") == (0, "1 file is valid\n", "")
    assert (site.load().host, site.resolve("README")) == ({}, None)
    text = (site.config / "host.yaml").read_text()
    site.write("host.yaml", re.sub(r"^#(?! [A-Z])", "", text, flags=re.MULTILINE))
    assert set(site.load().host) == {
        "apply",
        "steering",
        "io_cpus",
        "disks",
        "datastores",
        "xen",
        "migration",
        "history",
        "unmatched",
    }


def test_the_examples_are_valid(site, checkout):
    shutil.copytree(checkout / "policy/examples", site.config, dirs_exist_ok=True)
    assert site.run("check") == (0, "4 files are valid\n", "")
    assert site.resolve("db1").group_weight == 200
