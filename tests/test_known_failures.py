from tests import known_failures


def test_no_test_is_excused_for_libtpu_where_there_is_one(monkeypatch, tmp_path):
    monkeypatch.setenv("TPU_LIBRARY_PATH", str(tmp_path / "libtpu.so"))
    known = known_failures()
    assert known
    assert not [name for name, reason in known.items() if "libtpu is not installed" in reason]
