from tests.lm.agents.conftest import bench, model

__all__ = ["bench", "model"]
