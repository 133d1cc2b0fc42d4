"""What migrate and volume make of their arguments, as a user who is not root."""

import argparse
import os
import signal

import pytest

from vm_iopolicy.cli import app, quantities

LUN = "iscsi://san.invalid/iqn.2026-12.invalid.san:scratch/1"


@pytest.fixture
def run(paths, monkeypatch, capsys):
    def call(line):
        try:
            status = app.main(["--state-dir", paths.state, *line.split()])
        except SystemExit as end:
            status = end.code
        return status, capsys.readouterr().err

    monkeypatch.setattr(os, "geteuid", lambda: 1000)
    return call


@pytest.mark.parametrize(
    ("text", "size"),
    [("4k", 4096), ("512M", 512 << 20), ("1.5 GiB", 3 << 29), ("20GB", 20 << 30), ("2T", 2 << 40)],
)
def test_a_size_is_in_powers_of_1024(text, size):
    assert quantities.size(text) == size


@pytest.mark.parametrize("text", ["", "20", "0G", "-1G", "1e3M", "1,5G", "\u0663G", "1P", "1G\n"])
def test_what_is_not_a_size(text):
    with pytest.raises(argparse.ArgumentTypeError, match="is not a size"):
        quantities.size(text)


@pytest.mark.parametrize(
    ("text", "rate"),
    [("1MB/s", 10**6), ("100MiB/s", 100 << 20), ("1Gbit/s", 125 * 10**6), ("2.5 GB", 25 * 10**8)],
)
def test_a_rate_is_in_bytes_a_second(text, rate):
    assert quantities.bandwidth(text) == rate


@pytest.mark.parametrize("text", ["100", "100M", "100Mb/s", "100mB/s", "0MB/s", "7Mbit/s"])
def test_a_rate_that_is_ambiguous_or_too_low(text):
    with pytest.raises(argparse.ArgumentTypeError, match=text):
        quantities.bandwidth(text)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("migrate db", "expected DOMAIN HOST"),
        ("migrate db web host2.invalid", "expected DOMAIN HOST"),
        ("migrate --all", "expected HOST"),
        ("migrate --parallel 2 db host2.invalid", "--parallel goes only with --all"),
        ("migrate --keep-source --wipe-source db host2.invalid", "not allowed with"),
        ("migrate --max-downtime 300 db host2.invalid", "from 1ms to 2000s"),
        ("migrate --resume --map a=b db", "--map does not go with"),
        ("migrate --resume db host2.invalid", "expected DOMAIN\n"),
        ("migrate --resume --abort db", "not allowed with"),
        ("migrate --abort --all db", "not allowed with"),
        ("migrate --abort --dry-run db", "--dry-run does not go with --resume or --abort"),
        ("migrate --resume --keep-source db", "--keep-source does not go with"),
        ("migrate --resume --link-timeout 5 db", "--link-timeout does not go with"),
        ("migrate --peer-lost db host2.invalid", "--peer-lost goes only with"),
        ("migrate --via-secrets chap db host2.invalid", "--via-secrets goes only with --via"),
        ("migrate --link-timeout 0 db host2.invalid", "from 1 to 3600"),
        ("migrate --dry db host2.invalid", "unrecognized arguments: --dry"),
        ("volume remove db", "one NAME, or --old"),
        ("volume remove db root --old", "one NAME, or --old"),
        ("volume create db root 1G --extent-size 3M", "not a power of two"),
        ("volume create db root 1G --read-ahead 1K", "not a multiple of 4K"),
        ("volume grow db root +0G", "is not a size"),
    ],
)
def test_a_wrong_command_line(run, line, cause):
    status, errors = run(line)
    assert status == 2 and cause in errors


@pytest.mark.parametrize(
    "line",
    [
        f"migrate db host2.invalid --via {LUN} --bandwidth 1Gbit/s --link-timeout 60",
        "migrate --all --dry-run --json host2.invalid",
        "migrate --abort --peer-lost db",
        "volume create db root 1G --extent-size 1M --read-ahead 0",
        "volume grow db root +1G",
        "volume remove db --old --yes",
    ],
)
def test_a_valid_command_line_gets_as_far_as_needing_root(run, line):
    status, errors = run(line)
    assert status == 1 and "needs root" in errors


@pytest.mark.parametrize(
    ("words", "field", "operands"),
    [
        ("migrate db --dry-run host", "names", ["db", "host"]),
        ("volume adopt db --vg vg0 vda vdb", "disks", ["vda", "vdb"]),
        ("volume remove db --yes root", "names", ["root"]),
        ("status db --json web", "domains", ["db", "web"]),
    ],
)
def test_a_flag_may_stand_between_operands(words, field, operands):
    assert vars(app.parse(words.split()))[field] == operands


@pytest.mark.parametrize("content", [b"", b"db: {}", b"\xff", b"[]", b'{"io": {"weight": 10}}'])
def test_the_worker_refuses_and_keeps_a_file_that_is_no_request(
    run, tmp_path, monkeypatch, content
):
    monkeypatch.setattr(signal, "pthread_sigmask", lambda *_: None)
    file = tmp_path / "other.json"
    file.write_bytes(content)
    status, errors = run(f"worker {file}")
    assert status == 1 and errors.startswith(f"{file} is not a request from migrate\n")
    assert file.read_bytes() == content
