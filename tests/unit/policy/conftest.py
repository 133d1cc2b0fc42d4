import marshal
from pathlib import Path

import pytest

from vm_iopolicy.cli import app
from vm_iopolicy.policy import store
from vm_iopolicy.policy.compile import worker, worker_main
from vm_iopolicy.policy.runtime.domain_id import DomainId
from vm_iopolicy.util.paths import Paths


class Site:
    """A config directory and a state directory."""

    def __init__(self, root, capsys):
        self.config = root / "etc"
        self.state = root / "state"
        self.config.mkdir()
        self.paths = Paths(str(self.config), str(self.state))
        self._capsys = capsys

    def write(self, name, content):
        path = self.config / name
        path.parent.mkdir(exist_ok=True)
        # A new inode, since two writes in one clock tick can have the same ctime.
        draft = path.with_name(".draft")
        draft.write_bytes(content if isinstance(content, bytes) else content.encode())
        draft.replace(path)
        return str(path)

    def domains(self, **texts):
        for name, text in texts.items():
            self.write(f"domains.d/{name}.yaml", text)

    def remove(self, name):
        (self.config / name).unlink()

    def load(self):
        return store.load(self.paths)

    def resolve(self, name, uuid=""):
        return self.load().resolve(DomainId(name, uuid))

    def weight(self, name, uuid=""):
        return self.resolve(name, uuid).settings["io"]["weight"]

    def problems(self):
        return [(Path(each.path).name, each.last_valid_in_use) for each in self.load().problems]

    def run(self, *argv):
        """The exit status, the output and the errors, without the config directory's name."""
        status = app.main(["--config-dir", str(self.config), "--state-dir", str(self.state), *argv])
        out, err = self._capsys.readouterr()
        return status, *(text.replace(f"{self.config}/", "") for text in (out, err))


@pytest.fixture
def real_site(tmp_path, capsys):
    return Site(tmp_path, capsys)


@pytest.fixture
def site(real_site, monkeypatch):
    """With the worker's jobs done in this process, which spares each one pydantic's import."""

    def call(job, *arguments):
        return marshal.loads(marshal.dumps(worker_main.run(job, *arguments)))

    monkeypatch.setattr(worker, "call", call)
    return real_site


@pytest.fixture
def checkout():
    return Path(__file__).parents[3]
