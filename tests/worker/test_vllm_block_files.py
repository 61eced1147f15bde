"""The files of vLLM's disk tier. test_vllm_cache.py has them under a real engine."""

import hashlib
import resource
from concurrent.futures import ThreadPoolExecutor

import pytest

from worker.vllm.cache.block_files import BlockFiles

SIZE = 20_000
ROOM_FOR_TEN = 10 * 6 * 4096  # Each takes five blocks of the disk, and one for its folder.


def name(number):
    return hashlib.sha256(bytes([number])).digest()


def path(root, number, model="model"):
    """As vLLM names it."""
    text = name(number).hex()
    return root / "format" / model / text[:3] / f"{text[3:5]}_g0" / f"{text}.bin"


def content(*numbers):
    return b"".join(bytes([number]) * SIZE for number in numbers)


def call(method, root, numbers, buffer):
    paths = [str(path(root, number)) for number in numbers]
    return method(paths, memoryview(buffer), range(0, len(buffer), SIZE), SIZE, True)


def store(files, root, *numbers):
    return call(files.store, root, numbers, content(*numbers))


def load(files, root, *numbers):
    call(files.load, root, numbers, buffer := bytearray(SIZE * len(numbers)))
    return buffer


def held(root):
    return {number for number in range(100) if path(root, number).exists()}


def test_another_process_reads_what_one_has_written_and_no_other_user_can(tmp_path):
    tmp_path.chmod(0o755)
    files = BlockFiles(tmp_path, ROOM_FOR_TEN)
    assert (store(files, tmp_path, 1, 2), store(files, tmp_path, 2, 3)) == (2, 1)
    other = BlockFiles(tmp_path, ROOM_FOR_TEN)
    assert load(other, tmp_path, 3, 1) == content(3, 1)
    assert other.take_changes().read == [name(3), name(1)]
    assert other.used_bytes == files.used_bytes > 3 * SIZE
    assert [it.stat().st_mode & 0o777 for it in (tmp_path, path(tmp_path, 1))] == [0o700, 0o600]


DAMAGE = {
    "a bit": lambda good, _: good[:9] + bytes([good[9] ^ 1]) + good[10:],
    "half": lambda good, _: good[: SIZE // 2],
    "empty": lambda *_: b"",
    "longer": lambda good, _: good + b"\0",
    "vLLM's own": lambda good, _: good[:SIZE],
    "another block's": lambda _, other: other,
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_ends_the_load_there_and_is_written_again(tmp_path, damage):
    files = BlockFiles(tmp_path, ROOM_FOR_TEN)
    store(files, tmp_path, 1, 2, 3)
    good, other = (path(tmp_path, number).read_bytes() for number in (2, 3))
    path(tmp_path, 2).write_bytes(DAMAGE[damage](good, other))
    with pytest.raises(OSError, match="damaged") as caught:
        load(files, tmp_path, 1, 2, 3)
    changes = files.take_changes()
    assert (caught.value.num_succeeded, changes.faults) == (1, {"read": 1})
    assert changes.present == {name(1): True, name(2): False, name(3): True}
    assert store(files, tmp_path, 1, 2, 3) == 1


def test_a_file_of_another_model_is_refused(tmp_path):
    files = BlockFiles(tmp_path, ROOM_FOR_TEN)
    store(files, tmp_path, 1)
    (tmp_path / "format/model").rename(tmp_path / "format/other")
    with pytest.raises(OSError, match="damaged"):
        files.load([str(path(tmp_path, 1, "other"))], memoryview(bytearray(SIZE)), [0], SIZE)


def test_the_end_of_the_least_recently_used_prefix_makes_room(tmp_path):
    files, other = (BlockFiles(tmp_path, ROOM_FOR_TEN) for _ in range(2))
    store(files, tmp_path, 0, 1, 2, 3, 4)
    store(files, tmp_path, 5, 6, 7, 8, 9)
    load(files, tmp_path, 0, 1, 2, 3, 4)
    store(other, tmp_path, 10)
    assert held(tmp_path) == {0, 1, 2, 3, 4, 5, 6, 7, 10}
    assert not path(tmp_path, 9).parent.exists()
    store(other, tmp_path, *range(20, 30))
    store(files, tmp_path, 11)
    assert [key for key, there in files.take_changes().present.items() if there] == [name(11)]


def test_writers_stay_within_the_size_together_and_within_a_smaller_one_later(tmp_path):
    writers = [BlockFiles(tmp_path, ROOM_FOR_TEN) for _ in range(3)]
    (tmp_path / "size").write_text("damaged")
    (tmp_path / "format").mkdir()
    (tmp_path / "format/of a killed writer.part").write_bytes(content(0))
    with ThreadPoolExecutor(3) as pool:
        for number in range(90):
            pool.submit(store, writers[number % 3], tmp_path, number)
    assert 5 < len(held(tmp_path)) <= 10
    assert not list(tmp_path.rglob("*.part"))
    BlockFiles(tmp_path, ROOM_FOR_TEN // 5)
    assert len(held(tmp_path)) == 1


def test_a_write_that_fails_leaves_nothing(tmp_path):
    files, limits = BlockFiles(tmp_path, ROOM_FOR_TEN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE // 2, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            store(files, tmp_path, 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files.take_changes().faults == {"write": 1}
    assert {it.name for it in tmp_path.rglob("*") if it.is_file()} <= {"lock", "size"}
