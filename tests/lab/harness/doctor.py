"""Runs `vm-iopolicy doctor` on a lab host and reads its findings."""

import json
import time

# Any write, rename or new file shows in these times.
FILES = "find /var/lib/vm-iopolicy /etc/vm-iopolicy /etc/lvm /run/lvm -printf '%p %T@\\n' | sort"
AS_NOBODY = ("setpriv", "--reuid=nobody", "--regid=nogroup", "--clear-groups")


class DoctorRun:
    """One run of doctor. `cases` has the details, by id and then by domain."""

    def __init__(self, host, figures, label, *names, prefix=()):
        begun = time.monotonic()
        result = host.run([*prefix, "vm-iopolicy", "doctor", "--json", *names], check=False)
        self.status = result.returncode
        report = json.loads(result.stdout or '{"findings": [], "checks": []}')
        self.arguments = report.get("kernel_arguments")
        self.cases, self.severities = {}, {}
        for finding in report["findings"]:
            self.severities.setdefault(finding["id"], finding["severity"])
            for case in finding["cases"]:
                self.cases.setdefault(finding["id"], {})[case["domain"]] = case["detail"]
        self.results = {each["id"]: each["result"] for each in report["checks"]}
        self.unchecked = {
            each["id"]: each["reasons"][0]["reason"]
            for each in report["checks"]
            if each["result"] == "not-checked"
        }
        took = f"exit {self.status} in {time.monotonic() - begun:.1f} s"
        figures(label, f"{took}: {self.cases}; not checked: {self.unchecked} {result.stderr}")

    def of(self, severity):
        return {name for name, each in self.severities.items() if each == severity}

    def alarms(self):
        return set(self.severities) - self.of("note")
