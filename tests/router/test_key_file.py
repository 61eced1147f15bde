"""The keys file as editors, shells and the kubelet write it."""

import pytest

from router.tenants.key_file import SETTLE_S, UNFINISHED_S, KeyFile
from router.tenants.keyring import POLL_S
from router.tenants.keys import digest_of

RED = "keys:\n  - tenant: red\n    key: red-secret\n    models: [chat]\n"
BLUE = "  - tenant: blue\n    key: blue-secret\n    models: [chat]\n"


class Watched:
    """A file that a router polls, on a clock of the test's own."""

    def __init__(self, path):
        self.path, self.now = path, 0.0
        self.file = KeyFile(path, lambda: self.now)

    def wait(self, seconds):
        """The keys in force after each poll."""
        seen = []
        for _ in range(int(seconds / POLL_S)):
            self.now += POLL_S
            self.file.poll()
            seen.append(self.file.keys)
        return seen

    @property
    def tenants(self):
        return {key.tenant for key in self.file.keys.values()}


@pytest.fixture
def watched(tmp_path):
    (tmp_path / "keys.yaml").write_text(RED + BLUE)
    return Watched(tmp_path / "keys.yaml")


@pytest.mark.parametrize(
    "content", [None, "", "keys: []\n", "keys:\n#  - {key: red-secret, tenant: red}\n", "# keys:\n"]
)
def test_the_last_keys_can_be_revoked_and_brought_back(watched, content):
    watched.path.unlink() if content is None else watched.path.write_text(content)
    assert watched.wait(UNFINISHED_S + POLL_S)[-1] == {}
    assert str(watched.path) in watched.file.problem
    watched.path.write_text(RED)
    watched.wait(SETTLE_S + POLL_S)
    assert (watched.tenants, watched.file.problem) == ({"red"}, None)


def test_a_file_that_stalls_at_any_byte_locks_no_one_out_and_opens_nothing(watched):
    before = watched.file.keys
    for end in range(len(RED + BLUE)):
        watched.path.write_text((RED + BLUE)[:end])
        seen = watched.wait(UNFINISHED_S - POLL_S)
        watched.path.write_text(RED + BLUE)
        assert all(keys == before for keys in seen + watched.wait(UNFINISHED_S)), end


def test_a_new_key_counts_only_with_its_whole_secret_and_its_limits(watched):
    content = RED + BLUE + BLUE.replace("blue", "green")
    for end in range(len(content)):
        watched.path.write_text(content[:end])
        watched.wait(SETTLE_S if content[:end].endswith("\n") else UNFINISHED_S)
        assert watched.tenants == {"red", "blue"}, end
    watched.path.write_text(content)
    watched.wait(SETTLE_S + POLL_S)
    assert watched.file.keys[digest_of("green-secret")].models == ("chat",)


def test_an_editor_may_move_the_old_file_away_before_it_writes_the_new(watched):
    watched.path.rename(watched.path.with_suffix(".bak"))
    seen = watched.wait(UNFINISHED_S - POLL_S)
    watched.path.write_text("keys:\n" + BLUE)
    seen += watched.wait(SETTLE_S + POLL_S)
    assert all(digest_of("blue-secret") in keys for keys in seen)
    assert watched.tenants == {"blue"}


def test_the_kubelet_swaps_a_link_to_a_folder(tmp_path):
    def publish(version, content):
        (tmp_path / version).mkdir()
        (tmp_path / version / "keys.yaml").write_text(content)
        (tmp_path / "..data_tmp").symlink_to(version)
        (tmp_path / "..data_tmp").replace(tmp_path / "..data")

    publish("..1", RED)
    (tmp_path / "keys.yaml").symlink_to("..data/keys.yaml")
    watched = Watched(tmp_path / "keys.yaml")
    publish("..2", RED.replace("red", "tan"))
    assert all(watched.wait(SETTLE_S + POLL_S))
    assert watched.tenants == {"tan"}


def test_a_file_that_is_rewritten_all_the_time_still_takes_effect(watched):
    for _ in range(int(SETTLE_S / POLL_S) + 1):
        (new := watched.path.with_suffix(".new")).write_text("keys:\n" + BLUE)
        new.replace(watched.path)
        watched.wait(POLL_S)
    assert watched.tenants == {"blue"}


def test_a_file_that_cannot_be_read_changes_nothing(watched):
    watched.path.unlink()
    watched.path.mkdir()
    watched.wait(2 * UNFINISHED_S)
    assert watched.tenants == {"red", "blue"}
    assert "Cannot read" in watched.file.problem
