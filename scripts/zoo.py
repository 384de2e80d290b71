"""Runs benchmarks/zoo.py with the given arguments, in an environment of its own.

torchvision, which timm needs too, does not load beside the development environment's torch.
"""

import subprocess
import sys

from versions import ROOT, environment

from deploykit.support.versions import TESTED

TORCH, LIBRARIES = "2.14.1", ("torchvision==0.29.1", "timm==1.0.32")


def main() -> int:
    versions = next(tested for tested in TESTED if tested["torch"] == TORCH)
    python = environment("zoo", versions, "--editable", str(ROOT), *LIBRARIES)
    command = [python, ROOT / "benchmarks" / "zoo.py", *sys.argv[1:]]
    return subprocess.run(command, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
