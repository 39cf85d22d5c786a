"""Runs the `quantplug` command in this process."""

import io
import json
import sys
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import pytest

from quantplug import cli


def _run(arguments):
    with (
        mock.patch.object(sys, "argv", ["quantplug", *map(str, arguments)]),
        mock.patch("signal.signal"),
        redirect_stdout(io.StringIO()) as output,
        pytest.raises(SystemExit) as end,
    ):
        cli.main()
    return end.value.code or 0, output.getvalue()


def command(*arguments, status=0):
    code, output = _run(arguments)
    assert code == status, output
    return output


def as_json(*arguments, status=0):
    return json.loads(command(*arguments, "--json", status=status))


def failure(*arguments):
    """The one line that it fails with."""
    with redirect_stderr(io.StringIO()) as errors:
        code, output = _run(arguments)
    message = code if isinstance(code, str) else errors.getvalue().removesuffix("\n")
    assert code and not output and message.startswith("error: ") and "\n" not in message, (code, output, message)
    return message
