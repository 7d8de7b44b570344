"""What the controller, the replicas and the ranks say to each other, and how it is sent."""
