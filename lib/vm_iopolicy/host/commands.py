"""Runs the host's programs, and turns their failures into errors for the administrator."""

from __future__ import annotations

from vm_iopolicy.util.errors import Error


class CommandFailed(Error):
    pass


def run(*argv: str, timeout: float | None = 60, package: str | None = None, feed: str = "") -> str:
    """Run a command with `feed` as its input, and return its output.

    `package` is the Debian package to suggest if the command is not installed.
    """
    # This import costs a third of an interpreter's start, and most hooks run no command.
    import subprocess

    try:
        done = subprocess.run(
            argv,
            input=feed,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=timeout,
            check=False,
        )
    except FileNotFoundError:
        hint = f"apt install {package}" if package else None
        raise CommandFailed(f"{argv[0]} is not installed", hint) from None
    except subprocess.TimeoutExpired:
        raise CommandFailed(f"{argv[0]} did not finish within {timeout:g} s") from None
    if done.returncode:
        cause = done.stderr.strip() or f"exit status {done.returncode}"
        raise CommandFailed(f"{argv[0]} failed: {cause}")
    return done.stdout
