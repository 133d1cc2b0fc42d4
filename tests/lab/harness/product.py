"""What the lab knows about vm-iopolicy: its package, its files and its journal entries."""

import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.lab.harness.errors import LabError
from tests.lab.harness.links import Links

BUILD = Path(__file__).resolve().parents[3] / "build"
LOGS = BUILD / "lab-logs"
CONFIG = "/etc/vm-iopolicy"
LOADED = ["SYSLOG_IDENTIFIER=vm-iopolicy", "VM_IOPOLICY_EVENT=loaded"]


def built_packages() -> list[Path]:
    return list(BUILD.glob("vm-iopolicy_*_all.deb"))


def newest_package() -> Path:
    if not (packages := built_packages()):
        raise LabError(f"there is no package in {BUILD}; run: make deb")
    return max(packages, key=lambda path: path.stat().st_mtime)


def build_upgrade(folder: Path) -> Path:
    """The same code, as version 99.0."""
    build = ["make", "deb", "VERSION=99.0", f"OUT={folder}"]
    subprocess.run(build, cwd=BUILD.parent, check=True, capture_output=True)
    return next(folder.glob("*.deb"))


class Product(Links):
    def install(self, package: Path | str | None = None) -> None:
        """Install a package with apt, over any installed version."""
        path = Path(package or newest_package())
        self.copy(path, f"/tmp/{path.name}")
        options = ["--yes", "--reinstall", "--allow-downgrades", "--no-install-recommends"]
        self.run(["apt-get", "install", *options, f"/tmp/{path.name}"], timeout=600)

    def installed(self) -> bool:
        status = ["dpkg-query", "--show", "--showformat=${db:Status-Status}", "vm-iopolicy"]
        return self.run(status, check=False).stdout == "installed"

    @contextmanager
    def policy_change(self, timeout: float = 120) -> Iterator[None]:
        """After the block, wait until the service logs that it has loaded the files."""
        cursor = self.journal_cursor()
        yield
        self.wait_until(
            lambda: self.journal(*LOADED, after=cursor), "the service to load the policy", timeout
        )

    def drop_policy(self, name: str, text: str) -> None:
        with self.policy_change():
            self.write(policy_path(name), text)

    def remove_policy(self, name: str) -> None:
        with self.policy_change():
            self.run(["rm", policy_path(name)])

    def remove_all_policies(self) -> None:
        """Delete every file in the configuration directory that the package did not ship."""
        listing = f"dpkg-query --listfiles vm-iopolicy || true; echo; echo; find {CONFIG} ! -type d"
        shipped, _, found = self.run(listing, check=False).stdout.partition("\n\n")
        if added := set(found.splitlines()) - {"", *shipped.splitlines()}:
            if self.run(["systemctl", "is-active", "vm-iopolicy"], check=False).returncode:
                self.run(["rm", *added])
            else:
                with self.policy_change():
                    self.run(["rm", *added])


def policy_path(name: str) -> str:
    suffix = "" if name.endswith((".yaml", ".yml", ".json")) else ".yaml"
    return f"{CONFIG}/domains.d/{name}{suffix}"
