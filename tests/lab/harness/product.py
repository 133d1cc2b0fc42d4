"""Installs vm-iopolicy on a host, changes its policy files, and waits until it has loaded them."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tests.lab.harness import debs
from tests.lab.harness.links import Links

LOGS = debs.BUILD / "lab-logs"
CONFIG = "/etc/vm-iopolicy"
LOADED = ["SYSLOG_IDENTIFIER=vm-iopolicy", "VM_IOPOLICY_EVENT=loaded"]


class Product(Links):
    def install(self, package: Path | str | None = None, **variables: str) -> None:
        """Install a package with apt, over any installed version. apt gets the variables."""
        path = Path(package or debs.under_test())
        self.copy(path, f"/tmp/{path.name}")
        options = ["--yes", "--reinstall", "--allow-downgrades", "--no-install-recommends"]
        apt = ["env", *(f"{name}={value}" for name, value in variables.items()), "apt-get"]
        self.run([*apt, "install", *options, f"/tmp/{path.name}"], timeout=900)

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
