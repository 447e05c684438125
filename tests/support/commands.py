"""Running epireel as a user does."""

import subprocess
import sys
from pathlib import Path

from click.testing import CliRunner

import epireel
from epireel.cli import cli

EPIREEL = [sys.executable, "-m", "epireel"]


def command(*arguments, status=0):
    """In this process. Gives stdout and stderr together."""
    result = CliRunner().invoke(cli, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == status, result.output
    assert "Traceback" not in result.output or "sent text" in result.output
    assert "--debug for the traceback" not in result.output, result.output
    return result.output


def python(code, *arguments, **options):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def converted(source, out, **options):
    """Convert in this process, and open the result."""
    epireel.convert(source, out, **{"workers": 1, "progress": False} | options)
    return epireel.open(out)


def refusal(source, out, **options):
    """The causes of a conversion that must fail."""
    try:
        converted(source, out, **options)
    except epireel.ConvertError as error:
        return "\n".join(error.summary.failed.values())
    raise AssertionError("it was converted")


def files_of(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}
