"""Options, fixtures and reporting for the lab's tests."""

import re
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

import pytest

from tests.lab.harness import bootstrap, product
from tests.lab.harness.datastore_rig import CPUS, Rig
from tests.lab.harness.datastores import MODELLED
from tests.lab.harness.errors import EmulatorError
from tests.lab.harness.host import Host
from tests.lab.harness.lab import Lab
from tests.lab.harness.shared_hosts import SharedHosts
from tests.lab.harness.xen_host import XenHost

# In seconds, with the test's fixtures. The first test on a machine also builds the host image.
TIMEOUT = 1500
LAB = Path(__file__).parent


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("lab")
    group.addoption(
        "--release",
        type=int,
        choices=bootstrap.SUITES,
        default=13,
        help="the hosts' Debian release",
    )
    group.addoption(
        "--kept", action="store_true", help="share the hosts from `python3 -m tests.lab up`"
    )


def pytest_configure(config: pytest.Config) -> None:
    # Fixtures are torn down after an interrupt, but not after a plain SIGTERM.
    signal.signal(signal.SIGTERM, signal.default_int_handler)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """Give each lab test a timeout, unless it or the command line has one."""
    if not config.pluginmanager.hasplugin("timeout"):
        raise pytest.UsageError("the lab's tests need the package python3-pytest-timeout")
    if config.getoption("timeout") is None:
        for item in items:
            if item.path.is_relative_to(LAB) and not item.get_closest_marker("timeout"):
                item.add_marker(pytest.mark.timeout(TIMEOUT))


@pytest.fixture(scope="session")
def release(pytestconfig: pytest.Config) -> int:
    return pytestconfig.getoption("release")


@pytest.fixture
def lab(release: int) -> Iterator[Lab]:
    """Boots hosts that end with the test."""
    with Lab(release) as lab:
        yield lab


@pytest.fixture(scope="module")
def module_lab(release: int) -> Iterator[Lab]:
    """Boots hosts that end with the module, for its own fixtures."""
    with Lab(release) as lab:
        yield lab


@pytest.fixture(scope="session")
def shared_host(release: int, pytestconfig: pytest.Config) -> Iterator[SharedHosts]:
    with Lab(release) as lab:
        yield SharedHosts(lab, pytestconfig.getoption("kept"))


@pytest.fixture
def host(shared_host: SharedHosts) -> Host:
    """The shared host: the package installed, no guests and no policy files."""
    # Cleaning before a test, not after, leaves a kept host as a failure left it.
    return shared_host.take()


@pytest.fixture
def fresh_host(lab: Lab) -> Host:
    """A host of the test's own, with the package installed."""
    host = lab.host()
    host.install()
    return host


@pytest.fixture
def xen(shared_host: SharedHosts) -> XenHost:
    """The shared dom0: the package installed, no guests and no policy files."""
    return shared_host.take(xen=True)


@pytest.fixture
def fresh_xen(lab: Lab, shared_host: SharedHosts) -> XenHost:
    """A dom0 of the test's own, with the package installed."""
    # The last test's guests would go on working there.
    shared_host.end()
    host = lab.xen_host()
    host.install()
    return host


@pytest.fixture
def cluster(shared_host: SharedHosts) -> list[Host]:
    """The shared host1 and host2: on, linked, and each as clean as `host`."""
    return shared_host.take_cluster()


@pytest.fixture
def xen_cluster(shared_host: SharedHosts) -> list[XenHost]:
    """The shared Xen host1 and host2, which can run and migrate PVH guests."""
    return shared_host.take_cluster(xen=True)


@pytest.fixture
def storage_server(shared_host: SharedHosts, request: pytest.FixtureRequest) -> Host:
    """host3 of the test's cluster, without the package."""
    for name in {"cluster", "xen_cluster"}.intersection(request.fixturenames):
        request.getfixturevalue(name)
    return shared_host.take_storage_server()


@pytest.fixture(scope="module")
def datastore_rig(
    module_lab: Lab, shared_host: SharedHosts, pytestconfig: pytest.Config
) -> Iterator[Callable[[bool], Rig]]:
    """`datastore_rig(xen)` starts three guests on a host that has a storage server."""
    rigs = []

    def start(xen: bool) -> Rig:
        shared_host.end()
        if pytestconfig.getoption("kept"):
            host, *_, server = module_lab.kept_cluster(xen)
        else:
            host, server = module_lab.cluster(1, xen, cpus=CPUS, modelled=[MODELLED])
        if not host.installed():
            host.install()
        rigs.append(Rig([host] * 3, server))
        return rigs[-1]

    yield start
    for rig in rigs:
        rig.close()


@pytest.fixture
def figures(request: pytest.FixtureRequest) -> Callable[[str, object], None]:
    """`figures(label, value)` prints a measurement in the summary, even if the test fails."""

    def record(label: str, value: object) -> None:
        text = f"{value:.2f}" if isinstance(value, float) else str(value)
        request.node.user_properties.append((label, text))

    return record


@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item: pytest.Function, call: pytest.CallInfo) -> Iterator[None]:
    report = (yield).get_result()
    if not report.failed:
        return
    values = [getattr(value, "lab", value) for value in getattr(item, "funcargs", {}).values()]
    hosts = [host for lab in values if isinstance(lab, Lab) for host in lab.hosts]
    name = re.sub(r"[^\w.-]+", "_", f"{item.path.stem}.{item.name}")
    directory = product.LOGS / f"debian{item.config.getoption('release')}" / name
    for index, host in enumerate(hosts, 1):
        host.save_logs(directory / str(index))
    if hosts:
        report.sections.append(("lab logs", str(directory)))
    report.emulator_failed = bool(call.excinfo and call.excinfo.errisinstance(EmulatorError))


def pytest_terminal_summary(terminalreporter) -> None:
    outcomes = ("passed", "failed", "error", "xfailed")
    reports = [report for key in outcomes for report in terminalreporter.stats.get(key, [])]
    if measured := [each for each in reports if getattr(each, "user_properties", None)]:
        terminalreporter.section("figures")
        for report in measured:
            terminalreporter.line(report.nodeid)
            for label, text in report.user_properties:
                terminalreporter.line(f"    {label}: {text}")
    if crashed := [each for each in reports if getattr(each, "emulator_failed", False)]:
        terminalreporter.section("emulator failures, which say nothing about the product")
        for report in crashed:
            terminalreporter.line(report.nodeid)
