"""The entry point of the child process that `worker.call` starts.

The parent imports this module too, so each job imports its libraries only when it runs.
"""

from __future__ import annotations

import marshal
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

COMPILE = "compile"
CHECK_RULES = "check-rules"


def main() -> None:
    job, arguments = marshal.loads(sys.stdin.buffer.read())
    sys.stdout.buffer.write(marshal.dumps(run(job, *arguments)))


def run(job: str, *arguments: Any) -> Any:
    if job == CHECK_RULES:
        from vm_iopolicy.policy.compile import rules

        return rules.first_violation(*arguments)
    from vm_iopolicy.policy.compile import compile_job

    return compile_job.run(*arguments)
