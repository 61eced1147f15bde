from hypothesis import given
from hypothesis import strategies as st

from router.outputs.stop_checker import StopChecker

texts = st.text("abc", max_size=4)


def through(stops, pieces):
    scanner, sent = StopChecker(stops), ""
    for piece in pieces:
        sent += scanner.feed(piece)
        if scanner.hit:
            return sent, True
    return sent + scanner.flush(), False


@given(st.lists(texts.filter(bool), max_size=3), st.lists(texts, max_size=8))
def test_any_pieces_give_the_text_before_the_first_stop_to_end(stops, pieces):
    text = "".join(pieces)
    expected = text, False
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, ending))], True
            break
    assert through(stops, pieces) == expected


def test_only_a_possible_start_is_held_back():
    scanner = StopChecker(["END"])
    assert [scanner.feed(piece) for piece in ("aE", "Nb", "EN")] == ["a", "ENb", ""]
