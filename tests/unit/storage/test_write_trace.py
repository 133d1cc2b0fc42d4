"""Reading the kernel's trace of a device's writes."""

from pathlib import Path

from vm_iopolicy.host import kernel_files
from vm_iopolicy.storage import write_trace

TRACE = """\
block_bio_queue: 8,16 WS 2048 + 8 [kworker/0:1]
CPU:3 [LOST 17 EVENTS]
block_bio_queue: 8,16 FWS 0 + 0 [python3]
block_bio_queue: 8,16 W 8589934592 + 2048 [a 1 + 2 [b]
"""


def test_each_write_is_found_whatever_its_process_is_called(root):
    pipe = Path(kernel_files.path(f"{write_trace.INSTANCES}/ours/trace_pipe"))
    pipe.parent.mkdir(parents=True)
    pipe.write_text(TRACE)
    assert write_trace.take("ours") == [(1 << 20, 4096), (1 << 42, 1 << 20)]


def test_without_tracing_there_are_no_writes(root):
    assert write_trace.take("ours") == []
