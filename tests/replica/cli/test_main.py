from importlib.metadata import version

import pytest

from replica.cli import main


def test_the_version_is_the_distribution_s(capsys):
    with pytest.raises(SystemExit) as exit:
        main(["--version"])
    assert (exit.value.code, capsys.readouterr().out) == (
        0,
        f"replica {version('replica-runtime')}\n",
    )


def test_no_command_shows_the_usage(capsys):
    with pytest.raises(SystemExit) as exit:
        main([])
    assert exit.value.code == 2 and "usage: replica" in capsys.readouterr().err
