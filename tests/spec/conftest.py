from tests.hpcpack.conftest import shared

__all__ = ["shared"]
