from tests.fakes import kvm_host
from tests.unit.hypervisors.xen import conftest as dom0

kvm = kvm_host.kvm
site = dom0.site
