"""The progress that a migration reports, on the fake hosts."""

from tests.unit.migration.test_crash_matrix import new_cluster
from vm_iopolicy.migration import VIA


def test_the_check_and_the_wipe_of_a_lun_show_their_progress():
    with new_cluster(VIA) as cluster:
        assert cluster.migrate()["outcome"] == "moved"
        assert cluster.reported["extend"] == cluster.reported["own"] == 1
