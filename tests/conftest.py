import pytest

from headrace.cli.main import main


@pytest.fixture
def headrace(capsys):
    """Runs a command line, and returns its exit status, output and notes."""

    def call(*arguments):
        with pytest.raises(SystemExit) as ending:
            main([str(argument) for argument in arguments])
        return ending.value.code, *capsys.readouterr()

    return call
