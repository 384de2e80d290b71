"""Runs benchmarks/compare.py in an environment that has the peers and timm.

    python scripts/with_peers.py [ARGUMENT...]

timm needs torchvision, which does not load beside the CPU build of the recommended torch. The
environment stays in .venvs/ for the next time.
"""

import subprocess
import sys

from versions import ROOT, environment

from deploykit.support.versions import RECOMMENDED

VERSIONS = RECOMMENDED | {"torch": "2.14.1", "torchvision": "0.29.1"}


def main() -> None:
    python = environment("peers", VERSIONS, "--editable", f"{ROOT}[examples,peers]", "timm")
    command = [python, ROOT / "benchmarks" / "compare.py", *sys.argv[1:]]
    sys.exit(subprocess.run(command, check=False).returncode)


if __name__ == "__main__":
    main()
