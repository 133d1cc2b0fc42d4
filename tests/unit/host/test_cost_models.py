import json
from pathlib import Path
from types import SimpleNamespace

import pytest

from vm_iopolicy.host.block import cost_models
from vm_iopolicy.util.errors import Refused
from vm_iopolicy.util.paths import Paths

MODEL = dict(zip(cost_models.KEYS, range(1, 7), strict=True))
DISK = SimpleNamespace(name="sda", identity="wwid:naa.5000")


@pytest.fixture
def paths(tmp_path):
    return Paths(state=str(tmp_path))


def test_a_model_follows_the_identity_and_not_the_name(paths):
    cost_models.save(paths, DISK, MODEL)
    assert cost_models.load(paths, SimpleNamespace(name="sdb", identity=DISK.identity)) == MODEL
    assert cost_models.load(paths, SimpleNamespace(name="sda", identity="wwid:naa.5001")) is None


@pytest.mark.parametrize("identity", ["serial:../../x", "serial:é\udcff", "wwid:" + "nvme/" * 90])
def test_any_identity_stays_inside_the_folder(paths, tmp_path, identity):
    disk = SimpleNamespace(name="sda", identity=identity)
    cost_models.save(paths, disk, MODEL)
    assert cost_models.load(paths, disk) == MODEL
    assert [path.parent for path in tmp_path.rglob("*.json")] == [tmp_path / "models"]


@pytest.mark.parametrize("value", [0, -1, None, "9", True, 1.5])
def test_a_model_with_a_bad_coefficient_is_never_used(paths, value):
    cost_models.save(paths, DISK, MODEL)
    path = Path(cost_models.record_path(paths, DISK))
    path.write_text(json.dumps({**json.loads(path.read_text()), "model": {**MODEL, "wbps": value}}))
    with pytest.raises(Refused, match="calibrate sda"):
        cost_models.load(paths, DISK)
