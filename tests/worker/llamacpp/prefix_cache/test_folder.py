import shutil
from concurrent.futures import ThreadPoolExecutor

from worker.llamacpp.prefix_cache.entry import Entry
from worker.llamacpp.prefix_cache.folder import Folder

CAPACITY, DATA = 2**20, bytes(50_000)


def block(number):
    return Entry(number, number + 1, 64 * number, 64 * number + 64, "")


def opened(path, kv_format="format", capacity=CAPACITY):
    folder = Folder(path, capacity, kv_format)
    folder.files.open()
    return folder


def size(path):
    return sum(file.stat().st_size for file in path.rglob("*") if file.is_file())


def test_a_file_of_format_1_is_read(tmp_path):
    file = tmp_path / "tokenyard-kv-1/format" / f"{10:032x}" / f"64-70-{11:032x}-ab"
    file.parent.mkdir(parents=True)
    file.write_bytes(b"TYKV\x01\0\0\0" + bytes.fromhex("b04e5b99") + b"cells")
    folder = opened(tmp_path)
    assert folder.children([10, 11]) == [Entry(10, 11, 64, 70, "ab")]
    assert folder.read(Entry(10, 11, 64, 70, "ab")) == b"cells"


def test_replicas_of_any_model_keep_one_folder_within_its_size(tmp_path):
    def fill(kv_format):
        folder = opened(tmp_path, kv_format)
        for number in range(60):
            folder.write(block(number), DATA)
            assert folder.files.used <= CAPACITY

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(fill, "abcd"))
    assert CAPACITY / 2 < size(tmp_path) <= CAPACITY


def test_the_least_recently_used_go_first_and_nothing_else_is_deleted(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    folder = opened(tmp_path)
    for number in range(40):
        folder.write(block(number), DATA)
        assert folder.touch(block(0))
    assert [folder.touch(block(number)) for number in (1, 39)] == [False, True]
    opened(tmp_path, capacity=CAPACITY // 4)
    assert size(tmp_path) <= CAPACITY // 4
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_it_goes_on_after_a_half_written_file_a_lost_count_or_its_own_deletion(tmp_path):
    folder = opened(tmp_path)
    folder.write(block(0), DATA)
    (written,) = tmp_path.glob("*/*/*/*")
    written.with_name("tmp1234.part").write_bytes(bytes(CAPACITY))
    (folder.files.root / "size").write_text("")
    assert folder.children([0]) == [block(0)]
    folder.write(block(1), DATA)
    assert size(tmp_path) <= CAPACITY
    shutil.rmtree(folder.files.root)
    folder.write(block(2), DATA)
    assert folder.read(block(2)) == DATA
