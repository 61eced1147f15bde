import pytest

from router.formats.parser.schema import ArgumentTypes, referent


@pytest.mark.parametrize(
    ("step", "found"),
    [("0", "a"), ("1", "b"), ("2", None), ("x", None), ("0/x", None), ("1" * 5000, None)],
    ids=lambda value: str(value)[:5],
)
def test_a_pointer_into_a_list(step, found):
    assert referent({"anyOf": ["a", "b"]}, f"#/anyOf/{step}") == found


def test_pointers_into_a_list_do_not_each_read_all_of_it():
    class Counted(list):
        readings = 0

        def __iter__(self):
            self.readings += 1
            return super().__iter__()

    options = Counted([{"properties": {"n": {"type": "integer"}}}])
    options += [{"$ref": "#/anyOf/0"} for _ in range(100)]
    assert ArgumentTypes({"anyOf": options}).of("n") == {"number"}
    assert options.readings == 1
