"""The project as its users have it: built into a wheel, and installed away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path


def install(folder, from_git=False):
    """Returns the folder to put on PYTHONPATH. The source that it was built from is gone."""
    source, site = folder / "source", folder / "site packages"
    ignore = shutil.ignore_patterns(".*", "build", "*.egg-info", "tests")
    shutil.copytree(Path(__file__).parents[2], source, ignore=ignore)
    for step in (["init"], ["add", "."], ["commit", "-m", "All"]) if from_git else ():
        author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        subprocess.run(["git", *author, *step], cwd=source, check=True, capture_output=True)
    where = f"git+{source.as_uri()}" if from_git else source
    command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", site, where]
    subprocess.run(command, check=True, capture_output=True)
    shutil.rmtree(source)
    return site
