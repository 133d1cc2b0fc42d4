from tests.unit.dom0 import conftest as dom0
from tests.unit.libvirt import kvm_bench

kvm = kvm_bench.kvm
site = dom0.site
