"""The command line: results on standard output; progress and one-line errors on standard error."""

import io
import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from bpfis.cli.flags import in_flags, parser
from bpfis.inference.errors import FitError


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    log, handler = logging.getLogger("bpfis"), logging.StreamHandler()
    level = log.level
    told: set[str] = set()
    handler.setFormatter(_InFlags())
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Redirected output would take the locale's code page, which lacks most titles' letters.
        encoding = None if sys.stdout.isatty() else "utf-8"
        sys.stdout.reconfigure(encoding=encoding, errors="backslashreplace")

    def warn_once(message: object, *_: object, **__: object) -> None:
        if str(message) not in told:  # `evaluate` fits the same tables for every seed
            told.add(str(message))
            _tell("warning", message)

    log.addHandler(handler)
    log.setLevel(logging.WARNING if getattr(options, "quiet", False) else logging.INFO)
    try:
        home = options.command if options.command in ("run", "study", "evaluate") else "commands"
        with warnings.catch_warnings():
            warnings.showwarning = warn_once
            getattr(import_module(f"bpfis.cli.{home}"), options.command)(options)
        sys.stdout.flush()
    except (FitError, ValueError) as error:
        return _tell("error", error)
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        return _tell("error", f"{error.filename}: {error.strerror}" if error.filename else error)
    except MemoryError:
        return _tell("error", "out of memory: lower --k, --max-gated or --batch-size")
    except KeyboardInterrupt:
        resumes = options.command in ("fit", "study")
        _tell("interrupted", "the same command resumes" if resumes else "stopped")
        return 130
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
    return 0


class _InFlags(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return in_flags(record.getMessage())


def _tell(kind: str, message: object) -> int:
    print(f"{kind}: {in_flags(' '.join(str(message).splitlines()))}", file=sys.stderr)
    return 1
