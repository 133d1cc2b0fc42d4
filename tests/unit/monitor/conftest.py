from tests.unit.hypervisors.xen.conftest import site  # noqa: F401
from tests.unit.monitor.monitor_bench import kvm, watched  # noqa: F401
