"""The disk cache's bounds and keys. Damage and reuse are in tests/faults."""

import concurrent.futures
import stat

from tests.support import run_for_json

WORK = """
    import json, sys, torch

    for size in range(1, int(sys.argv[1]) + 1):
        assert (torch.ones(size, device="tpu") * 2).sum().item() == 2 * size
    print(json.dumps(torch.tpu.counters()))
"""


def run(folder, programs=1, **env):
    env |= {"TORCH_PJRT_CACHE_DIR": folder, "TORCH_PJRT_PADDING": 0}
    return run_for_json(WORK, programs, env=env)


def test_the_cache_stays_within_its_size_and_spares_other_files(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    assert run(tmp_path, 20, TORCH_PJRT_CACHE_SIZE="40k")["compiles"] == 20
    sizes = [file.stat().st_size for file in tmp_path.glob("*.pjrt")]
    assert 1 < len(sizes) < 20
    assert sum(sizes) <= 40 * 1024
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_processes_share_a_private_folder_and_a_flipped_bit_is_a_miss(tmp_path):
    folder = tmp_path / "new" / "cache"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(run, [folder] * 2, [4] * 2))
    files = list(folder.iterdir())
    assert len(files) == 4
    assert {stat.S_IMODE(path.stat().st_mode) & 0o077 for path in [folder, *files]} == {0}
    contents = bytearray(files[0].read_bytes())
    contents[-100] ^= 1
    files[0].write_bytes(contents)
    counters = run(folder, 4)
    assert (counters["compiles"], counters["cache_loads"]) == (1, 3)
    assert run(folder, LIBTPU_INIT_ARGS="--any")["cache_loads"] == 0


def test_a_folder_that_cannot_be_made_is_only_a_miss(tmp_path):
    (tmp_path / "file").touch()
    assert run(tmp_path / "file" / "cache")["compiles"] == 1


def test_the_cache_is_on_by_default(tmp_path):
    run(None, XDG_CACHE_HOME=tmp_path)
    assert len(list(tmp_path.glob("torch-pjrt/*.pjrt"))) == 1
