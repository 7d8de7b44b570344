"""What a control job's replicas run: environments, and the actor that steps them."""
