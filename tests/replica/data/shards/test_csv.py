"""CSV as people save it reads as a clean file does, or gets a message that names the cause."""

import numpy as np
import pytest
from shard_files import assert_same, read_all

from replica import Dataset, InvalidArgumentError

WANT = {"id": np.array([2**53 + 1, -2, 3]), "price": np.array([1234.5, -0.25, 7.0])}
ID = 2**53 + 1


def read(tmp_path, *texts, **options):
    for number, text in enumerate(texts):
        (tmp_path / f"{number}.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_all(Dataset(tmp_path, 2, **options))


@pytest.mark.parametrize(
    "text",
    [
        f"id,price\n{ID},1234.5\n-2,-0.25\n3,7\n",
        f"price,id\n1234.5,{ID}\n-.25,-2\n7e0,3",
        f"\ufeffid;price\r\n{ID};1234,5\r\n-2;-0,25\r\n3;7\r\n",
        f"id;price\r{ID};1234.5\r;\r-2;-0.25\r3;7\r",
        f"id\tprice\n{ID}\t1.234,5\n\t\n-2\t-0,25\n\n3\t7\n\n\n",
        f'"id","price"\n"{ID}","1234,5"\n"-2","-0,25"\n"",""\n"3","7"\n',
        f'id,price\n{ID},"1,234.5"\n-2,-0.25\n3,7\n',
        f" id , price \n+{ID} , 1234.5\n -2, \N{MINUS SIGN}0.25\n3 ,+7 \n",
        f"Sales, by day\nExported 2024\n\nid;price\n{ID};1234,5\n-2;-0,25\n3;7\n",
        f"Sales,\n,\nid,price\n{ID},1234.5\n,\n-2,-0.25\n3,7\n",
        f"Year,2024\n\nid,price\n{ID},1234.5\n-2,-0.25\n3,7\n",
        f"sep=;\nid;price;\n{ID};1 234,5;\n-2;-0,25;\n3;7;\n",
        f",id,price\n0,{ID},1234.5\n1,-2,-0.25\n2,3,7\n",
    ],
)
def test_a_csv_as_people_save_it_reads_as_a_clean_one(tmp_path, text):
    assert_same(read(tmp_path, text), WANT)


def test_text_in_other_columns_may_hold_anything(tmp_path, monkeypatch):
    monkeypatch.setattr("replica.data.shards.formats.csv_files._BLOCK_BYTES", 64)
    notes = ['"two\nlines, ""quoted""\n\n"', "plain", "", "caf\xe9"]
    text = "n,note\n" + "".join(f"{n},{notes[n % 4]}\n" for n in range(99))
    assert_same(read(tmp_path, text.encode("latin-1"), columns=["n"]), {"n": np.arange(99)})


def test_a_column_takes_the_type_that_all_its_files_need(tmp_path):
    got = read(
        tmp_path, "a,b,c,d\n1,1,1,True\n", "a,b,c,d\n", f"a,b,c,d\n2,nan,{2**64 - 1},false\n"
    )
    want = [1, 2], [1, np.nan], np.array([1, 2**64 - 1], np.uint64), [True, False]
    assert_same(got, dict(zip("abcd", map(np.array, want))))


def test_one_column_may_have_decimal_commas_and_a_title(tmp_path):
    assert_same(read(tmp_path, "Prices\n\nx\n1,5\n2\n3,25\n"), {"x": np.array([1.5, 2, 3.25])})


def test_a_mark_that_may_mean_either_is_settled_by_the_user(tmp_path):
    text = "n;x\n1;1.234\n2;5\n"
    with pytest.raises(InvalidArgumentError, match=r"column 'x', row 0 is '1.234'.*pass decimal="):
        read(tmp_path, text)
    assert read(tmp_path, text, decimal=".")["x"].tolist() == [1.234, 5]
    assert read(tmp_path, text, decimal=",")["x"].tolist() == [1234, 5]
    assert read(tmp_path, text.replace(";", ","))["x"].tolist() == [1.234, 5]


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["a,b\n1,2\n\n3,\n"], "0.csv, column 'b', row 1 is empty"),
        (["a,b\n1,2\n3,N/A\n"], "0.csv, column 'b', row 1 is 'N/A', which is not a number"),
        (["a,b\n1,N/A\n3,4\n"], "0.csv, column 'b', row 0 is 'N/A'"),
        (["a,b\nx,y\n3,4\n"], "0.csv, column 'a', row 0 is 'x'"),
        (["a,b\n1,0x10\n3,4\n"], "0.csv, column 'b', row 0 is '0x10'"),
        (["a,b\n1,2\n3,4\n5\n6,7\n"], "0.csv, row 2 has 1 values, but the header has 2"),
        (["a,b\n1,2,5\n3,4,5\n"], "0.csv.*header"),
        (["a;b\n1;2,5\n3;4.5\n"], "0.csv, column 'b', row . is .*points and commas"),
        (["1,2\n3,4\n"], "0.csv cannot be read: no line names its columns"),
        (["x,2\ny,4\n"], "0.csv cannot be read: no line names its columns"),
        (["a,a\n1,2\n"], "0.csv has more than one column named 'a'"),
        (["a,b\n1,2\n".encode("utf-16")], "0.csv cannot be read: it is saved as UTF-16"),
        ([f"a\n1\n{ID}\n0.5\n"], f"0.csv, column 'a', row 1 is the integer {ID}"),
        ([f"a\n1\n{ID}\n", "a\n0.5\n"], f"0.csv, column 'a', row 1 is the integer {ID}"),
        ([f"a\n{2**64 + 1}\n"], "0.csv, column 'a', row 0 is the integer .* no integer type"),
        (["a\n-1\n", f"a\n{2**63}\n"], "0.csv, column 'a', row 0 is -1"),
        (["a\ntrue\n", "a\n2\n"], "1.csv, column 'a' holds int64"),
    ],
)
def test_what_cannot_be_read_is_named(tmp_path, texts, message):
    with pytest.raises(InvalidArgumentError, match=message):
        read(tmp_path, *texts)


@pytest.mark.parametrize("last", ["Total;3;\r\n;;\r\n", '"Grand total:";3;', "SUMME;3;\n"])
def test_a_last_row_of_totals_is_not_taken_for_a_sample(tmp_path, last):
    with pytest.raises(InvalidArgumentError, match=r"0.csv, row 2 is labelled .* totals"):
        read(tmp_path, f"city;n;\nOslo;1;\nBern;2;\n{last}", columns=["n"])


def test_a_label_that_other_rows_share_is_data(tmp_path):
    text = "op,n\nsum,1\nmax,2\nsum,3\n"
    assert read(tmp_path, text, columns=["n"])["n"].tolist() == [1, 2, 3]
