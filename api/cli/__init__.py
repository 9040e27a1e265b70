"""The command line: results on standard output; progress and one-line errors on standard error."""

import logging
import os
import sys
import warnings
from collections.abc import Sequence
from importlib import import_module

from bpfis.cli.flags import parser
from bpfis.inference.errors import FitError


def main(arguments: Sequence[str] | None = None) -> int:
    options = parser().parse_args(arguments)
    log, handler = logging.getLogger("bpfis"), logging.StreamHandler()
    level = log.level
    log.addHandler(handler)
    log.setLevel(logging.WARNING if getattr(options, "quiet", False) else logging.INFO)
    try:
        home = options.command if options.command in ("run", "study") else "commands"
        with warnings.catch_warnings():
            warnings.showwarning = _warn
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


def _warn(message: object, *_: object, **__: object) -> None:
    _tell("warning", message)


def _tell(kind: str, message: object) -> int:
    print(f"{kind}: {' '.join(str(message).splitlines())}", file=sys.stderr)
    return 1
