import os
import subprocess
import sysconfig

import pytest

# Types the words into bash as the README sets it up, and prints what Tab would offer.
SCRIPT = """
eval "$(_DEPLOYKIT_COMPLETE=bash_source deploykit)"
compopt() { echo "<files>"; }
COMP_WORDS=(deploykit "$@"); COMP_CWORD=$#
_deploykit_completion deploykit
echo "${COMPREPLY[@]}"
"""


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pu", "push-and-bench"),
        ("export --target arm64-b", "arm64-baseline"),
        ("export --target configs/", "<files>"),
        ("check mod", "<files>"),
    ],
)
def test_tab_completes_commands_targets_and_files(typed, offered):
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    command = ["bash", "-c", SCRIPT, "bash", *typed.split()]
    printed = subprocess.check_output(command, env=os.environ | {"PATH": path}, text=True)
    assert printed.split() == [offered]
