import re
import shlex
from importlib.metadata import version

import pytest

from replica.cli import COMMANDS, _parser, main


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


def help_of(command, capsys):
    with pytest.raises(SystemExit) as exit:
        main([command, "--help"])
    assert exit.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_the_help_explains_every_option_and_has_examples_that_parse(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    text, examples = re.split(r"\nexamples?:\n", help_of(command, capsys))
    entries = re.findall(r"\n  (\S.*(?:\n   .*)*)", text)
    assert entries
    for entry in entries:
        assert re.search(r"\S\s{2,}\S", entry), f"no help for {entry}"
    assert examples.strip()
    for example in examples.splitlines():
        words = shlex.split(example)
        parsed = _parser().parse_args(words[words.index("replica") + 1 :])
        assert parsed.run.__name__.endswith(command)


@pytest.mark.parametrize(
    ("words", "status", "cause"),
    [
        ("rnu", 2, "invalid choice: 'rnu'"),
        ("demo --replicas two", 2, "--replicas: invalid int value: 'two'"),
        ("serve", 2, "required: --keys, --replicas"),
        ("demo --replicas 0", 1, "replicas must be an integer of at least 1"),
        ("run absent.hlo", 1, "absent.hlo"),
        ("run f.hlo --timeout 0", 2, "for no limit, leave it out"),
        ("check f.hlo --tolerance nan", 2, "expected a finite number"),
        ("--log-level debug launch train.py", 1, "--log-level does not go with launch"),
        ("check absent.hlo", 1, "absent.hlo"),
        ("replay .", 1, "is not a snapshot"),
        ("simulate absent.hlo --topology absent.toml", 1, "absent."),
        ("keys file/keys", 1, "file/keys"),
        ("serve --keys absent --replicas 2", 1, "absent"),
    ],
)
def test_an_error_is_one_line_and_a_status(words, status, cause, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(SystemExit) as exit:
        raise SystemExit(main(words.split()))
    [line] = capsys.readouterr().err.splitlines()
    assert (
        exit.value.code == status and re.match(r"replica( \w+)?: error: ", line) and cause in line
    )
