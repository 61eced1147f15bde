"""Pydantic's findings, worded for the person who wrote the input."""

from pydantic_core import ErrorDetails


def location(error: ErrorDetails) -> str:
    """The place of the fault, as in `models[0].pools[1].engine`."""
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in error["loc"])
    return "".join(steps).removeprefix(".")


def complaint(error: ErrorDetails) -> str:
    where = location(error)
    match error["type"]:
        case "missing":
            return f"{where} is required."
        case "model_type" | "dict_type":
            message = "expected keys with values"
        case "tuple_type":
            message = "expected a list"
        case "string_type" if isinstance(error["input"], int | float):
            message = f"expected text, but this reads as {error['input']}: put it in quotes"
        case _:
            message = error["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{where}: {message}." if where else f"{message}."
