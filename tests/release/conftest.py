import pytest

from cutlass_backend.cli import main


@pytest.fixture
def run(capsys, tmp_path):
    """Runs the command on a cache of its own. Returns what it printed, or its complaint if it is expected to fail."""

    def call(*arguments, status=0):
        try:
            code = main(["--cache-dir", str(tmp_path / "cache"), *map(str, arguments)])
        except SystemExit as stop:
            code = stop.code
        printed = capsys.readouterr()
        assert code == status, printed
        return printed.err if status else printed.out

    return call
