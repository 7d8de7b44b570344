from tests.cluster.conftest import file

__all__ = ["file"]
