"""The project as its users have it: built into a wheel, and installed away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path


def install(folder):
    """Returns the folder to put on PYTHONPATH. The source that it was built from is gone."""
    source, site = folder / "source", folder / "site packages"
    ignore = shutil.ignore_patterns(".*", "build", "*.egg-info", "tests")
    shutil.copytree(Path(__file__).parents[2], source, ignore=ignore)
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, source]
    subprocess.run(command, check=True, capture_output=True)
    shutil.rmtree(source)
    return site
