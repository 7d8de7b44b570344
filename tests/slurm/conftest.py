import pytest

from tests.slurm.cluster import Cluster


@pytest.fixture(scope="session")
def idle_clusters(slurm_available):
    """By the testbed's options, the clusters that a test has left as it found them."""
    clusters = {}
    yield clusters
    for cluster in clusters.values():
        cluster.close()


@pytest.fixture
def cluster(idle_clusters, request):
    """One with an empty queue. An indirect parameter gives the testbed's options.

    Tests share it until one harms a host or changes a setting. With the mark `new_cluster`, no
    job has run on it before, so ids count from 1.
    """
    options = tuple(getattr(request, "param", ()))
    cluster = idle_clusters.pop(options, None)
    if cluster and request.node.get_closest_marker("new_cluster"):
        cluster.close()
        cluster = None
    cluster = cluster or Cluster(*options)
    yield cluster
    try:
        cluster.end_test()
        if cluster.is_reusable():
            idle_clusters[options] = cluster
    finally:
        if options not in idle_clusters:
            cluster.close()
