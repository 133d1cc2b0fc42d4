"""Answers the source's requests on the destination. This is `vm-iopolicy peer`."""

from __future__ import annotations

import inspect
import json
import os
import select
import signal
import socket
import sys
import traceback
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

from vm_iopolicy import __version__
from vm_iopolicy.host import kernel_files, log
from vm_iopolicy.hypervisors import detect, migration_driver
from vm_iopolicy.migration import journal as journals
from vm_iopolicy.migration import locks, preflight_destination
from vm_iopolicy.migration.destination import Destination
from vm_iopolicy.migration.endpoint import OPERATIONS
from vm_iopolicy.migration.image import Image
from vm_iopolicy.migration.images import incoming, sameness
from vm_iopolicy.migration.images.disk_users import DiskUsers
from vm_iopolicy.migration.transport import PROTOCOLS
from vm_iopolicy.util.errors import Error, Refused, cause
from vm_iopolicy.util.paths import Paths
from vm_iopolicy.util.threads import in_background


def serve(paths: Paths) -> None:
    # A request that has begun is finished, even if the connection ends.
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    server = PeerServer(paths)
    with suppress(BrokenPipeError), answers:
        # A login script may have left its last line unfinished.
        print(file=answers, flush=True)
        for line in sys.stdin:
            print(json.dumps(server.answer(_request(line))), file=answers, flush=True)


def _request(line: str) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        raise Refused("peer was sent a line that is not a request from migrate") from None


class PeerServer:
    """Passes each request to the `Destination` of its guest."""

    def __init__(self, paths: Paths) -> None:
        self._paths = paths
        self._destinations: dict[str, Destination] = {}
        self._tokens: dict[str, str] = {}

    def answer(self, request: dict[str, Any]) -> dict[str, Any]:
        try:
            return {"result": self._perform(request)}
        except Error as error:
            return {"error": error.message, "hint": error.hint}
        except OSError as error:
            return {"error": cause(error)}
        except Exception as error:
            log.emit("failed", traceback.format_exc(), log.ERROR)
            return {"error": f"{type(error).__name__}: {error}"}

    @cached_property
    def _driver(self) -> migration_driver.MigrationDriver:
        return detect.connect_for_migration(self._paths)

    @cached_property
    def _users(self) -> DiskUsers:
        """A connection serves one plan, or the preflight of one migration."""
        return DiskUsers(self._driver)

    def _perform(self, request: dict[str, Any]) -> Any:
        operation = request["operation"]
        if operation == "hello":
            return {
                "protocol": max(set(request["protocols"]) & set(PROTOCOLS), default=None),
                "release": __version__,
                "boot": kernel_files.boot_id(),
                "name": socket.gethostname(),
            }
        name, arguments = request["domain"], request["arguments"]
        if operation == "examine":
            return preflight_destination.examine(self._paths, self._driver, self._users, arguments)
        if operation == "locate":
            return incoming.locate(arguments["images"], self._driver.pool_folder)
        if operation == "sees_mark":
            return sameness.sees_mark(Image.of(arguments["image"]), arguments["mark"])
        if operation == "fingerprint":
            return sameness.fingerprint(arguments["path"], arguments["is_overlay"])
        if operation == "claim":
            self._tokens[name] = locks.claim(name)
            return self._tokens[name]
        if operation == "revive":
            with locks.of_domain(self._paths, name):
                destination = self._destination(name, request["id"])
                return destination.revive() if destination.record else None
        if operation == "arrive":
            self._destination(name, request["id"]).await_guest(lambda: self._is_abandoned(name))
            operation = "fence"
        if operation not in OPERATIONS:
            raise Error(f"release {__version__} cannot {operation}")
        with locks.of_domain(self._paths, name):
            if not self._is_current(name):
                raise Error("a newer connection has taken the migration over")
            method = getattr(self._destination(name, request["id"]), operation)
            # A later release may send arguments that this one does not know.
            known = inspect.signature(method).parameters
            return method(**{key: value for key, value in arguments.items() if key in known})

    def _destination(self, name: str, id: str) -> Destination:
        if not (destination := self._destinations.get(name)):
            destination = self._destinations[name] = Destination(self._paths, self._driver, name)
            # After a newer connection has taken over, this process's journal is out of date.
            is_current = partial(self._is_current, name)
            in_background(destination.watch, "link", destination.check_link, is_current)
            in_background(destination.watch, "mirror", destination.check_mirror, is_current)
        found = journals.load(self._paths, name)
        destination.record = (
            found if found and (found.id, found.role) == (id, journals.DESTINATION) else None
        )
        return destination

    def _is_current(self, name: str) -> bool:
        return locks.is_current(name, self._tokens.get(name))

    def _is_abandoned(self, name: str) -> bool:
        return not self._is_current(name) or bool(select.select([sys.stdin], [], [], 0)[0])
