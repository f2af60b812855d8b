import pytest

from torch_pjrt._plan.prices import read_prices


def read(folder, name, contents, flags=()):
    (folder / name).write_bytes(contents if isinstance(contents, bytes) else contents.encode())
    return read_prices(folder / name, [*flags])


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        ("a.csv", "chip,price\nv6e,1.35\nv5e,0.6\n"),
        ("a.csv", "\ufeffOur prices;\r\n\r\nPrice (USD); Chip\r\n$1,35;TPU v6e\r\n;\r\n0,60;V5E"),
        ("a.txt", "chip\tprice\nTrillium\t1.35\nv5e\t.6\n".encode("utf-16")),
        ("a.toml", "v6e = 1.35\nv5e = '0.60'"),
        ("a.toml", "[prices.v6e]\nprice = 1.35\n[prices.v5e]\nprice = 0.6"),
    ],
)
def test_files_as_people_save_them(tmp_path, name, contents):
    assert read(tmp_path, name, contents) == {"v6e": 1.35, "v5e": 0.6}


def test_a_flag_wins(tmp_path):
    assert read(tmp_path, "a.toml", "v6e = 1", ["v6e=2"]) == {"v6e": 2}


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("v6e-4,10.80", "line 2: unknown chip 'v6e-4'; a price is for one chip"),
        ('v6e,"1,350"', "line 2: expected US dollars"),
        ("v6e,€2.50", "expected US dollars"),
        ("v6e,-1", "expected US dollars"),
        ("v6e,2,70", "more cells than the header"),
        ("v6e,1\nv6e,2", "line 3: v6e already has the price"),
        ("", "holds no prices"),
    ],
)
def test_doubtful_rows_are_refused(tmp_path, rows, message):
    with pytest.raises(RuntimeError, match=message):
        read(tmp_path, "a.csv", "chip,price\n" + rows)
