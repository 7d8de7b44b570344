"""Making rollouts: the controller, the replicas, and the protocol between them."""
