import json
import subprocess
import sys

from click.testing import CliRunner

from deploykit.cli.main import main


def invoke(*arguments):
    """In this process, which has torch loaded already."""
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def spawn(*arguments, python_flags=(), **options):
    command = [sys.executable, *python_flags, "-m", "deploykit", *map(str, arguments)]
    return subprocess.run(
        command, capture_output=True, text=True, timeout=600, check=False, **options
    )


def rows_of(folder):
    results = json.loads((folder / "results.json").read_text())
    assert results["format"] == 3
    return results["results"]


def assert_exits(result, exit_code, *phrases):
    assert result.exit_code == exit_code, result.output
    assert "Traceback" not in result.output
    for phrase in phrases:
        assert phrase in " ".join(result.output.split()), result.output
