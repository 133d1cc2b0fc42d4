import errno
import os
import stat
import struct

import pytest

from vm_iopolicy.hypervisors.xen.xl import config_files, file_replacement
from vm_iopolicy.util.errors import Refused

OLD, NEW = "name = 'db1' # \udce9\n", "name = 'db2' # \udce9\n"
ACL, DEFAULT_ACL = "system.posix_acl_access", "system.posix_acl_default"
# Version 2, then the owner, user 4242, the group, the mask and others.
READ_FOR_4242 = struct.pack(
    "<I" + "HHi" * 5, 2, *(1, 6, -1), *(2, 4, 4242), *(4, 0, -1), *(16, 4, -1), *(32, 0, -1)
)


@pytest.fixture
def xen(tmp_path):
    (tmp_path / "xen/auto").mkdir(parents=True)
    return tmp_path / "xen"


def put(path, text=OLD):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text, errors="surrogateescape")
    return path


def content(path):
    return path.read_text(errors="surrogateescape")


def scan(*paths):
    return config_files.scan([str(path) for path in paths])


def set_attribute(path, name, value):
    try:
        os.setxattr(path, name, value)
    except OSError as error:
        pytest.skip(f"{name}: {error.strerror}")


def test_each_real_file_is_found_once_under_its_real_path(xen):
    first, away = put(xen / "any-name"), put(xen.parent / "srv/web.cfg", "name='web'")
    put(xen / "auto/mail", "name='mail'")
    put(xen / "deeper/lost.cfg")
    (xen / "auto/10-db1").symlink_to("../any-name")
    (xen / "auto/web").symlink_to(away)
    (xen / "twin.cfg").hardlink_to(first)
    found = scan(xen, xen, xen / "missing", first)
    assert [(each.name, each.origin) for each in found.configs] == [
        ("db1", str(first)),
        ("mail", str(xen / "auto/mail")),
        ("web", str(away)),
    ]
    assert found.broken == []
    assert config_files.watched([str(xen), str(xen / "missing")]) == [
        str(each) for each in (xen, xen / "auto", away.parent)
    ]
    assert scan() == ([], [])


def test_what_is_no_guests_config_is_skipped(xen):
    leftovers = "~ .dpkg-old .dpkg-dist .ucf-new .bak .BAK .bak2 .bak-2024-01-31 .old .orig .swp"
    for name in ("xl.conf", "cpupool", "xlexample.hvm", "a.example", ".a.cfg", "#a.cfg#"):
        put(xen / name)
    for ending in leftovers.split():
        put(xen / f"a.cfg{ending}")
    put(xen / "nameless.cfg", "memory = 1\n")
    put(xen / "oxenstored.conf", "pid-file = /run/a\n")
    put(xen / "binary.cfg", OLD + "#\0\n")
    put(xen / "huge.cfg", OLD + "\n" * 2**20)
    os.mkfifo(xen / "fifo.cfg")
    (xen / "folder.cfg").mkdir()
    (xen / "null.cfg").symlink_to("/dev/null")
    (xen / "dangling").symlink_to("nowhere")
    put(xen / "shop.example.cfg", "name = 'shop'")
    found = scan(xen)
    assert ([each.name for each in found.configs], found.broken) == (["shop"], [])


def test_a_file_meant_as_a_config_is_listed_as_broken(xen):
    for name in ("a.cfg", "auto/b", "linked", "README"):
        put(xen / name, "Not a config\n")
    put(xen / "named", "name = 'a'\r\n")
    (xen / "auto/c").symlink_to("../linked")
    (xen / "auto/gone").symlink_to("../gone.cfg")
    (xen / "loop.cfg").symlink_to("loop.cfg")
    broken = {os.path.relpath(path, xen): error for path, error in scan(xen).broken}
    assert broken.keys() == {"a.cfg", "auto/b", "linked", "named", "gone.cfg", "loop.cfg"}
    assert broken["named"].startswith(f"{xen}/named:1:11: xl rejects a carriage return")
    assert broken["gone.cfg"] == f"{xen}/auto/gone: No such file or directory"


def test_an_old_file_is_read_again_only_after_a_change(xen, monkeypatch):
    path = put(xen / "a.cfg")
    monkeypatch.setattr(config_files, "CACHE_AFTER_SECONDS", 3600)
    assert scan(xen).configs[0] is not scan(xen).configs[0]
    monkeypatch.setattr(config_files, "CACHE_AFTER_SECONDS", 0)
    assert scan(xen).configs[0] is scan(xen).configs[0]
    config_files.rewrite(str(path), OLD, NEW)
    assert scan(xen).configs[0].name == "db2"
    path.unlink()
    assert scan(xen).configs == []


def test_a_rewrite_goes_through_a_symlink_and_keeps_owner_and_mode(xen):
    path, link = put(xen / "a.cfg"), xen / "auto/a"
    link.symlink_to("../a.cfg")
    path.chmod(0o640)
    owner = (4242, 4243) if os.geteuid() == 0 else (os.geteuid(), os.getegid())
    os.chown(path, *owner)
    config_files.rewrite(str(link), OLD, NEW)
    status = path.stat()
    assert (content(path), link.is_symlink()) == (NEW, True)
    assert (status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)) == (*owner, 0o640)
    assert sorted(os.listdir(xen)) == ["a.cfg", "auto"]


@pytest.mark.parametrize(("name", "value"), [("user.note", b"mine"), (ACL, READ_FOR_4242)])
def test_a_rewrite_keeps_attributes(xen, name, value):
    path = put(xen / "a.cfg")
    set_attribute(path, name, value)
    config_files.rewrite(str(path), OLD, NEW)
    assert (content(path), os.getxattr(path, name)) == (NEW, value)


def test_the_draft_is_never_more_readable_than_the_original(xen, monkeypatch):
    path, seen, chmod = put(xen / "a.cfg"), [], os.fchmod
    path.chmod(0o640)
    set_attribute(xen, DEFAULT_ACL, READ_FOR_4242)

    def spy(descriptor, mode):
        seen.append((os.fstat(descriptor).st_mode & 0o077, ACL in os.listxattr(descriptor)))
        chmod(descriptor, mode)

    monkeypatch.setattr(os, "fchmod", spy)
    config_files.rewrite(str(path), OLD, NEW)
    assert (seen, ACL in os.listxattr(path)) == ([(0, False)], False)


@pytest.mark.parametrize(
    ("prepare", "cause"),
    [
        (lambda path: put(path, OLD + "\n"), "has changed since it was read"),
        (lambda path: path.chmod(0o444), "is read-only"),
        (lambda path: (path.parent / "auto/a").hardlink_to(path), "has 2 hard links"),
    ],
)
def test_a_refused_rewrite_changes_nothing(xen, prepare, cause):
    path = put(xen / "a.cfg")
    prepare(path)
    before = content(path)
    with pytest.raises(Refused, match=cause):
        config_files.rewrite(str(path), OLD, NEW)
    assert (content(path), sorted(os.listdir(xen))) == (before, ["a.cfg", "auto"])


def test_a_file_that_has_gone_is_not_made_again(xen):
    with pytest.raises(Refused, match="No such file"):
        config_files.rewrite(str(xen / "a.cfg"), OLD, NEW)
    assert os.listdir(xen) == ["auto"]


def test_an_edit_made_during_the_sync_is_kept(xen, monkeypatch):
    path = put(xen / "a.cfg")
    monkeypatch.setattr(os, "fsync", lambda _: put(path, "name = 'theirs'\n"))
    with pytest.raises(Refused, match="has changed since it was read"):
        config_files.rewrite(str(path), OLD, NEW)
    assert (content(path), sorted(os.listdir(xen))) == ("name = 'theirs'\n", ["a.cfg", "auto"])


def test_a_full_disk_leaves_the_file_and_no_draft(xen, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    path = put(xen / "a.cfg")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(Refused, match="No space left"):
        config_files.rewrite(str(path), OLD, NEW)
    assert (content(path), sorted(os.listdir(xen))) == (OLD, ["a.cfg", "auto"])


def test_only_our_own_old_drafts_are_cleared_away(xen):
    path, fresh = put(xen / "a.cfg"), put(xen / f"{file_replacement.DRAFT}fresh")
    for name in (f"{file_replacement.DRAFT}old", ".a.cfg.swp"):
        os.utime(put(xen / name), (0, 0))
    config_files.rewrite(str(path), OLD, NEW)
    assert set(os.listdir(xen)) == {"a.cfg", "auto", ".a.cfg.swp", fresh.name}
