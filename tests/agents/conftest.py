from tests.router.api.conftest import serve  # noqa: F401
