import re

from replica.cli import main
from replica.data import digits


def test_the_demo_learns_digits_that_it_has_not_seen(capsys):
    assert main(["demo"]) == 0
    assert float(re.search(r"test accuracy (\d\.\d{3})\n\Z", capsys.readouterr().out)[1]) >= 0.95


def test_a_bad_replica_count_is_one_line(capsys):
    assert main(["demo", "--replicas", "0"]) == 1
    assert re.fullmatch(r"replica: error: .*replica.*0.*\n", capsys.readouterr().err)


def test_all_the_digits_are_shipped():
    images, labels = digits()
    assert (images.shape, images.min(), images.max()) == ((1797, 64), 0, 1)
    assert set(labels) == set(range(10))
