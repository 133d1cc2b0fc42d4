# Every target installs what it needs, with sudo unless run as root.

# `make deb VERSION=0.1.1 OUT=/tmp/next` builds an upgrade of the same code.
VERSION := $(shell sed -n '1s/.*(\(.*\)).*/\1/p' debian/changelog)
OUT := build
DEB = $(OUT)/vm-iopolicy_$(VERSION)_all.deb

# Only Debian's interpreter sees Debian's python3-* packages.
PYTHON := /usr/bin/python3
VENV := build/venv
PROMTOOL := build/promtool
NEED := tools/apt-need
# The lab needs root. -B leaves no byte code of root's in the tree.
LAB_PYTHON = $(if $(filter 0,$(shell id -u)),,sudo) $(PYTHON) -B

# There are more workers than cores, because many tests wait for a child process or a timeout.
UNIT_OPTIONS = --quiet --numprocesses $$(($$(nproc) + 2))
# The tests start Python some hundreds of times. Without byte code, each would compile the source.
unexport PYTHONDONTWRITEBYTECODE

BUILD_PACKAGES := debhelper dh-python pybuild-plugin-pyproject python3-setuptools scdoc
RUN_PACKAGES := python3-jsonschema python3-libvirt python3-prometheus-client python3-pydantic \
	python3-pyroute2 python3-rich python3-yaml
# python3-libvirt brings libvirt's RelaxNG schemas with it.
UNIT_PACKAGES := $(RUN_PACKAGES) ansible-core libxen-dev python3-libnbd python3-lxml \
	python3-markdown-it python3-pyte python3-pytest python3-pytest-xdist qemu-system-x86 \
	qemu-utils
LAB_PACKAGES = $(shell sed 's/\#.*//' tests/lab/packages)

SCRIPTS = $(shell grep -rlIE '^\#!.*\b(ba)?sh$$' .ci debian hooks libexec tests tools) completion/vm-iopolicy.bash

.NOTPARALLEL:
.PHONY: deb test lint test-unit lintian test-other-pydantic demo lab-shell test-smoke \
	test-release test-lab test-matrix \
	bench bench-native bench-xen bench-migration bench-qos bench-devices bench-datastores bench-tuning \
	bench-copier bench-backup clean need-test need-lab

deb:
	@$(NEED) $(BUILD_PACKAGES)
	@tools/build-deb '$(VERSION)' '$(OUT)'

test: need-test lint test-unit lintian

lint: $(VENV)/ready
	@$(NEED) $(RUN_PACKAGES) shellcheck
	$(VENV)/bin/ruff check . bin/vm-iopolicy
	$(VENV)/bin/mypy
	PYTHONPATH=lib $(VENV)/bin/lint-imports --no-cache --no-logo
	shellcheck $(SCRIPTS)

test-unit: $(PROMTOOL)
	@$(NEED) $(UNIT_PACKAGES)
	$(PYTHON) -m pytest $(UNIT_OPTIONS)

lintian: deb
	@$(NEED) lintian
	lintian --fail-on error,warning '$(DEB)'

# Debian 13's release, or one of Debian 12's series that runs on a newer Python.
test-other-pydantic: $(PROMTOOL)
	@$(NEED) $(UNIT_PACKAGES) python3-venv
	$(PYTHON) -m venv --system-site-packages build/other-pydantic
	build/other-pydantic/bin/pip install --quiet "$$($(PYTHON) -c 'import pydantic; \
		print("pydantic==" + ("2.10.6" if pydantic.VERSION.startswith("1.") else "1.10.22"))')"
	build/other-pydantic/bin/python -m pytest $(UNIT_OPTIONS)

demo: need-lab deb
	$(LAB_PYTHON) -m tests.lab demo

lab-shell: need-lab deb
	$(LAB_PYTHON) -m tests.lab shell

test-smoke: need-lab deb
	$(LAB_PYTHON) -m pytest tests/lab -m smoke

# `make test-release SHARD=1/2` runs the first half. A second run skips the tests that have passed.
test-release: need-lab deb
	$(LAB_PYTHON) -m tests.lab release-tests $(if $(SHARD),--shard '$(SHARD)')

test-lab: need-lab deb
	$(LAB_PYTHON) -m pytest tests/lab --release 13 -m 'not matrix'
	$(LAB_PYTHON) -m pytest tests/lab --release 12 -m 'not matrix'

test-matrix: need-lab deb
	$(LAB_PYTHON) -m pytest tests/lab -m matrix

bench: bench-qos bench-devices bench-datastores bench-tuning bench-native bench-copier bench-backup bench-xen bench-migration

bench-native:
	@$(NEED) $(RUN_PACKAGES)
	$(PYTHON) -m tests.bench
	PYTHONPATH=lib $(PYTHON) -B -m tests.bench.history

# sshd needs root, and the folder that its service would make.
bench-copier:
	@$(NEED) $(RUN_PACKAGES) openssh-server
	mkdir -p build /run/sshd
	PYTHONPATH=lib $(PYTHON) -B -m tests.bench.copier

bench-backup: need-lab deb
	$(LAB_PYTHON) -m tests.lab backup

bench-xen: need-lab deb
	$(LAB_PYTHON) -m tests.lab bench --xen

bench-migration: need-lab deb
	$(LAB_PYTHON) -m tests.lab bench --cluster

bench-qos: need-lab deb
	@$(NEED) python3-matplotlib
	$(LAB_PYTHON) -m tests.lab qos
	$(LAB_PYTHON) -m tests.lab qos --xen

bench-devices: need-lab deb
	$(LAB_PYTHON) -m tests.lab devices --kernel
	PYTHONPATH=lib $(PYTHON) -B -m tests.simulator

# Every case on NFS, and the shares on every kind of storage.
bench-datastores: need-lab deb
	$(LAB_PYTHON) -m tests.lab datastores --storage nfs
	$(LAB_PYTHON) -m tests.lab datastores --only shares --storage nbd
	$(LAB_PYTHON) -m tests.lab datastores --only shares $(addprefix --storage ,local raid5 luks overlays)
	$(LAB_PYTHON) -m tests.lab datastores --only shares --xen --storage raid5 --storage iscsi
	$(LAB_PYTHON) -m tests.lab datastores --two-hosts

# `make bench-tuning VG=vg0` uses this machine's own libvirt, and scratch volumes in that group.
bench-tuning: need-lab deb
	$(LAB_PYTHON) -m tests.lab tuning $(if $(VG),--here '$(VG)')

clean:
	rm -rf build

# One run of apt is faster than one for each step.
need-test:
	@$(NEED) $(BUILD_PACKAGES) $(UNIT_PACKAGES) lintian python3-venv shellcheck

need-lab:
	@$(NEED) $(BUILD_PACKAGES) $(LAB_PACKAGES)

$(PROMTOOL):
	@tools/fetch-promtool $@

$(VENV)/ready: tools/requirements.txt
	@$(NEED) python3-venv
	$(PYTHON) -m venv --system-site-packages $(VENV)
	$(VENV)/bin/pip install --quiet --requirement $<
	touch $@
