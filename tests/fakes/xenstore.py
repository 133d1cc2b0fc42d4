"""xenstore in a dictionary, with watches."""

import threading

HOME = "/local/domain/0/"
TIMEOUT = 60


class Closed(BaseException):
    """Ends a thread that waits for events."""


def absolute(path):
    return path if path.startswith(("/", "@")) else HOME + path


class FakeXenstore:
    def __init__(self):
        self.nodes = {f"{HOME}name": "Domain-0"}
        self.trouble = None  # An exception that every call raises.
        self._watches = []
        self._events = []
        self._turn = threading.Condition()
        self._watcher_runs = True
        self._closed = False

    def __enter__(self):
        self._check()
        return self

    def __exit__(self, *_):
        pass

    def read(self, path):
        self._check()
        return self.nodes.get(absolute(path), "" if self.entries(path) else None)

    def entries(self, path):
        self._check()
        folder = absolute(path) + "/"
        within = (node.removeprefix(folder) for node in self.nodes if node.startswith(folder))
        return list(dict.fromkeys(node.partition("/")[0] for node in within))

    def write(self, path, value):
        assert len(str(value).encode()) <= 2048
        self.nodes[absolute(path)] = str(value)
        self.fire(path)

    def write_into(self, folder, key, value):
        if exists := self.read(folder) is not None:
            self.write(f"{folder}/{key}", value)
        return exists

    def update(self, folder, values):
        for key, value in values.items():
            self.write(f"{folder}/{key}", value)

    def remove(self, path):
        folder = absolute(path) + "/"
        self.nodes = {k: v for k, v in self.nodes.items() if not f"{k}/".startswith(folder)}
        self.fire(path)

    def watch(self, path):
        """A new watch fires at once."""
        self._watches.append(path)
        self._events.append(path)

    def fire(self, path):
        for watched in set(self._watches):
            if f"{absolute(path)}/".startswith(f"{absolute(watched)}/"):
                whole = watched.startswith("/")
                self._events.append(absolute(path) if whole else path.removeprefix(HOME))

    def changes(self, wait):
        """The watcher runs only within `deliver`, so that a test decides what it sees."""
        if wait and not self._events:
            with self._turn:
                while not self._events and not self._closed:
                    self._watcher_runs = False
                    self._turn.notify_all()
                    self._turn.wait_for(lambda: self._watcher_runs)
        if self._closed:
            raise Closed
        self._check()
        events, self._events = self._events, []
        return events

    def deliver(self, start=lambda: None):
        """Run the watcher until it has nothing left to do."""
        with self._turn:
            self._watcher_runs = True
            start()
            self._turn.notify_all()
            assert self._turn.wait_for(lambda: not self._watcher_runs, TIMEOUT), "it is never idle"

    def end_watcher(self, thread):
        with self._turn:
            self._closed = self._watcher_runs = True
            self._turn.notify_all()
        thread.join(TIMEOUT)
        self._closed, self._watches, self._events = False, [], []

    def _check(self):
        if self.trouble:
            raise self.trouble
